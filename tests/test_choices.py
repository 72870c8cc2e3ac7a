"""Models that choose among items: with masked logits, and with the chosen item always first."""

import math
import warnings
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.distributions import Categorical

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


@pytest.mark.parametrize("row", [0, 299])
def test_a_label_that_was_not_on_offer_is_refused(row):
    (items, offered), y, _ = shop(300, 2.0, 0)
    offered[row] = torch.arange(5) != y[row]
    with pytest.raises(ValueError, match="label that the model rules out"):
        fit(partial(Chooser, -math.inf), ((items, offered), y), **SHORT)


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


@pytest.mark.parametrize(("leans", "taste"), [(0, 0.0), (1, 2.0)], ids=["no taste", "a constant"])
def test_one_label_for_every_row_is_not_enough(leans, taste):
    with pytest.warns(UserWarning, match="no better than ignoring the inputs"):
        fit(partial(Pairs, leans), preferences(taste, 0), likelihood="bernoulli", **SHORT)
