"""Models that choose among items: with masked logits, and with the chosen item always first."""

import math
import warnings
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.utils.data import DataLoader

from ngld_nb import fit
from ngld_nb.posterior.tangent import rough_tangent
from ngld_nb.target.probes import agree

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SHORT = {"steps": 300, "chains": 2, "samples": 20, "progress": False}
MASKS = [-math.inf, -1e9, -1e4]


class Chooser(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.score, self.mask = nn.Linear(2, 1), mask

    def forward(self, items, offered):
        return self.score(items)[..., 0].masked_fill(~offered, self.mask)


def shop(rows, taste, seed):
    """One to five items on offer; the one that was chosen; and the true log-probabilities."""
    torch.manual_seed(seed)
    items, offered = torch.randn(rows, 5, 2), torch.rand(rows, 5) < 0.5
    offered[torch.arange(rows), torch.randint(5, [rows])] = True
    law = Categorical(logits=(taste * items[..., 0]).masked_fill(~offered, -math.inf))
    return (items, offered), law.sample(), law


@cache
def fitted(mask, taste, **options):
    with warnings.catch_warnings(record=True, action="always") as heard:
        post = fit(partial(Chooser, mask), shop(300, taste, 0)[:2], **SHORT | options)
    return post, " ".join(str(doubt.message) for doubt in heard if doubt.category is UserWarning)


@pytest.mark.parametrize("mask", MASKS)
def test_the_gain_is_on_a_rival_that_knows_the_offer_too(mask):
    post, doubts = fitted(mask, 2.0)
    x, y, law = shop(500, 2.0, 1)
    diagnosis = post.diagnose(x, y=y)
    true_gain = (law.log_prob(y) + x[1].sum(1).log()).mean()
    assert not doubts and diagnosis.usable and math.isfinite(diagnosis.rhat)
    assert diagnosis.gain == pytest.approx(float(true_gain), abs=0.03)
    assert post.predict(x).probs[~x[1]].max() < 1e-30


@pytest.mark.parametrize("mask", MASKS)
def test_knowing_the_offer_is_no_skill(mask):
    post, doubts = fitted(mask, 0.0)
    x, y, _ = shop(500, 0.0, 1)
    assert "no better than ignoring the inputs" in doubts
    assert "learnt" in post.diagnose(x, y=y).failed


@pytest.mark.parametrize("method", ["hmc", "ensemble", "laplace"])
def test_other_methods_take_an_infinite_mask(method):
    post, doubts = fitted(-math.inf, 2.0, method=method)
    x, y, law = shop(500, 2.0, 1)
    assert not doubts and post.predict(x).report(y)["nll"] < 0.05 - law.log_prob(y).mean()


def test_a_difference_leaves_an_infinite_mask_as_it_is():
    def f(tensors):
        return tensors["w"] + torch.tensor([0, -math.inf])

    found = rough_tangent(f, {"w": torch.zeros(2)}, {"w": torch.ones(2)}, torch.float32)
    torch.testing.assert_close(found, torch.tensor([1, -math.inf]))


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_hides_no_difference_between_two_outputs(mask):
    output = torch.tensor([1.0, 2.0, mask])
    assert agree(output, output * (1 + 1e-6)) and not agree(output, output + 0.01)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("method", ["langevin", "ensemble"])
@pytest.mark.parametrize("name", ["y", "validation"])
def test_a_label_that_was_not_on_offer_is_objected_to(name, method, mask):
    sets = {"y": shop(300, 2.0, 0)[:2], "validation": shop(300, 2.0, 1)[:2]}
    (_, offered), y = sets[name]
    offered[299] = torch.arange(5) != y[299]
    validation = sets[name] if name == "validation" else None
    objection = ValueError if mask == -math.inf else UserWarning  # which is an error here
    with pytest.raises(objection, match=f"{name} has a label that the model rules out"):
        fit(partial(Chooser, mask), sets["y"], validation=validation, method=method, **SHORT)


def test_a_wild_opinion_is_not_taken_for_a_mask():
    layer = nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[1e4], [-1e4]])
    with warnings.catch_warnings(action="ignore"):  # such a start is hard to leave
        post = fit(layer, (torch.ones(20, 1), torch.arange(20) % 2), **SHORT)
    assert post.run["finished"]


def test_batches_of_different_numbers_of_classes_are_refused_at_once():
    (items, _), y, _ = shop(60, 2.0, 0)
    batches = [(items[:30], y[:30] % 3), (items[30:, :3], y[30:] % 3)]
    scorer = nn.Sequential(nn.Linear(2, 1), nn.Flatten())
    with pytest.raises(ValueError, match="3 classes for one batch and 5 for another"):
        fit(scorer, DataLoader(batches, batch_size=None, shuffle=True), **SHORT)


class Pairs(nn.Module):
    def __init__(self, leans):
        super().__init__()
        self.score, self.leans = nn.Linear(2, 1), leans

    def forward(self, chosen, rejected):
        return self.score(chosen) - self.score(rejected) + self.leans * self.score.bias


def preferences(taste, seed):
    torch.manual_seed(seed)
    a, b = torch.randn(2, 400, 2)
    first = torch.bernoulli((taste * (a - b)[:, :1]).sigmoid()).bool()
    return (a.where(first, b), b.where(first, a)), torch.ones(400)


@pytest.mark.parametrize("method", ["langevin", "ensemble"])
def test_preferences_with_the_chosen_item_first_can_be_learnt(method):
    options = SHORT | {"likelihood": "bernoulli", "method": method}
    post = fit(partial(Pairs, leans=0), preferences(2.0, 0), **options)
    x, y = preferences(2.0, 1)
    nll = post.predict(x).report(y)["nll"]
    assert nll < 0.45 and post.diagnose(x, y=y).gain == pytest.approx(math.log(2) - nll, abs=0.02)


def test_preferences_without_a_cause_are_not_learnt():
    with pytest.warns(UserWarning, match="no better than ignoring the inputs"):
        fit(partial(Pairs, leans=0), preferences(0.0, 0), likelihood="bernoulli", **SHORT)


@pytest.mark.parametrize("batch_size", [None, 100])
@pytest.mark.parametrize(("leans", "taste"), [(0, 1e4), (1, 2.0)], ids=["clear", "a constant"])
def test_a_model_that_never_goes_against_the_one_label_is_not_judged(leans, taste, batch_size):
    (chosen, rejected), y = preferences(taste, 0)
    x = chosen + torch.tensor([0.3, 0]), rejected
    with pytest.warns(UserWarning, match="Every label is the same.*cannot tell"):
        post = fit(
            partial(Pairs, leans), (x, y), likelihood="bernoulli", batch_size=batch_size, **SHORT
        )
    diagnosis = post.diagnose(x, y=y)
    assert "learnt" not in diagnosis.failed and diagnosis.gain is None
    assert "Not checked: whether it has learnt" in diagnosis.advice
