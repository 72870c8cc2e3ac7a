"""A loader that pads each batch to its own length is predicted and scored as if padded to one."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from ngld_nb import Posterior, compare, fit
from ngld_nb.methods.langevin import Langevin, directions_per_target
from ngld_nb.target import assemble
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.starts import Maker

QUICK = {"method": "swag", "steps": 100, "samples": 8, "progress": False}
GENERATOR = torch.Generator().manual_seed(0)
TEXTS = [torch.randint(1, 9, (2 + row // 20,), generator=GENERATOR) for row in range(100)]


def collate(texts):
    tags = pad_sequence([text % 3 for text in texts], batch_first=True, padding_value=-100)
    return pad_sequence(texts, batch_first=True), tags


class Tagger(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3))
        self.axis = axis

    def forward(self, x):
        return self.layers(x).movedim(2, self.axis)


X, Y = collate(TEXTS)
RAGGED = DataLoader(TEXTS, 10, collate_fn=collate)


@pytest.mark.parametrize("axis", [1, 2])
def test_ragged_batches_score_as_padded_ones(axis):
    post = fit(lambda: Tagger(axis), (X, Y), **QUICK)
    whole, ragged, real = post.predict(X), post.predict(RAGGED), Y != -100
    assert ragged.report(Y) == pytest.approx(whole.report(Y), abs=1e-6)
    torch.testing.assert_close(ragged.entropy[real], whole.entropy[real])
    torch.testing.assert_close(ragged.probs.movedim(axis, 2)[~real], torch.full((200, 3), 1 / 3))
    torch.testing.assert_close(ragged.entropy[~real], torch.full((200,), math.log(3)))
    assert not ragged.mutual_information[~real].any()
    assert post.calibrate(RAGGED) == pytest.approx(post.calibrate(X, Y), rel=1e-4)
    assert post.conformal(RAGGED)(X).equal(post.conformal(X, Y)(X))


def test_they_can_be_compared_on():
    options = {"methods": ["swag"], "steps": 100, "samples": 8, "progress": False}
    ragged = compare(lambda: Tagger(2), (X, Y), test=RAGGED, **options)
    whole = compare(lambda: Tagger(2), (X, Y), test=(X, Y), **options)
    assert ragged.nll.item() == pytest.approx(whole.nll.item(), abs=1e-6)


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "poisson"])
def test_other_ragged_outputs_are_refused(likelihood):
    """Here the positions are the classes, labels or counts."""
    post = Posterior(nn.Sequential(nn.Embedding(9, 1), nn.Flatten()), likelihood)
    post.collect()
    with pytest.raises(ValueError, match="differ in shape from batch to batch"):
        post.predict(RAGGED)


def test_ignored_labels_do_not_count_as_targets():
    x, y = torch.randn(100, 4), (torch.arange(100) % 2).where(torch.arange(100) < 10, -100)
    maker = Maker(lambda: nn.Linear(4, 2), None, 0)
    problem = assemble(maker, (x, y), likelihood_of("categorical"), chains=1, batch_size=100)
    state = Langevin(problem.target, 100, seed=0).init(problem.weights)
    assert directions_per_target(problem.target, state) == 10 / 10
