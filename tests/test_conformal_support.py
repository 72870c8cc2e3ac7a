"""A conformal interval ends on values that can occur, and loses none of those."""

import math

import pytest
import torch
from torch import distributions as d
from torch import nn

from ngld_nb import Posterior
from ngld_nb.posterior import conformal
from ngld_nb.posterior.conformal import Conformal, possible

INF = math.inf


def posterior(likelihood, outputs=2, shifts=(0.0, 0.1)):
    """Each sample's output is its input, plus a shift."""
    model = nn.Linear(outputs, outputs)
    nn.init.eye_(model.weight)
    post = Posterior(model, likelihood)
    for shift in shifts:
        nn.init.constant_(model.bias, shift)
        post.collect()
    return post


class Unstated(d.Normal):
    support = d.Distribution.support


def mixture(f):
    return d.MixtureSameFamily(d.Categorical(logits=f), d.Binomial(torch.tensor([3, 5]), logits=f))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("likelihood", "least", "most"),
    [
        ("poisson", 0, 20),
        (lambda f: d.NegativeBinomial(f.exp(), 0.5), 0, 20),
        (lambda f: d.Independent(d.Poisson(f.exp()), 1), 0, 20),
        (lambda f: d.Binomial(torch.tensor([4, 30]), logits=f), 0, [4, 20]),
        (lambda f: d.Multinomial(7, logits=f), 0, 7),
        (lambda f: d.OneHotCategorical(logits=f), 0, 1),
        (mixture, 0, 5),
        (lambda f: d.LogNormal(f, 1.0), 0, 20.5),
        (lambda f: d.Beta(f.exp(), 1.0), 0, 1),
        (lambda f: d.Dirichlet(f.exp()), 0, 1),
        (lambda f: d.Pareto(2.0, 3 + f.exp()), 2, 20.5),
        (lambda f: d.Pareto(f.exp(), 3.0), -20.5, 20.5),
        (lambda f: d.Uniform(0.0, f.exp()), 0, 20.5),
        (lambda f: d.Normal(f, 1.0), -20.5, 20.5),
        (lambda f: Unstated(f, 1.0, validate_args=False), -20.5, 20.5),
    ],
)
def test_ends_are_cut_to_the_bounds_that_do_not_move(likelihood, least, most, mode):
    post = posterior(likelihood)
    with mode():
        prediction = post.predict(torch.zeros(3, 2))
        wide = torch.full(prediction._shape, 20.5)
        low, high = possible(prediction, -wide, wide)
    assert low.shape == high.shape == wide.shape
    assert (low == least).all()
    assert (high == torch.tensor(most)).all()


def test_each_row_keeps_the_most_trials_that_any_sample_gives_it():
    post = posterior(lambda f: d.Binomial(f.long(), 0.5), 1, shifts=(0.0, 2.0))
    trials = torch.arange(300.0)[:, None]
    _, high = possible(post.predict(trials), 0 * trials, INF + trials)
    assert high.equal(trials + 2)


@pytest.mark.parametrize("rate", [0.3, 4, 1e6])
@pytest.mark.parametrize("spread", [0, 1, 3])
def test_counts_keep_every_target_and_every_tie(rate, spread, monkeypatch):
    x = math.log(rate) + torch.randn(500, 1)
    y = (x.exp() + spread * (x / 2).exp() * torch.randn(500, 1)).round().abs()
    intervals = posterior("poisson", 1, shifts=[0.0]).conformal(x, y)
    low, high = intervals(x)
    ends = torch.cat([low, high])
    assert ends.equal(ends.round()) and not ends.signbit().any()
    assert ((low <= y) & (y <= high)).sum() >= 451
    monkeypatch.setattr(conformal, "possible", lambda _, *ends: ends)
    raw_low, raw_high = intervals(x)
    near = (torch.cat([raw_low, raw_high]).round().view(2, 500, 1) + torch.arange(-1, 2)).abs()
    assert ((low <= near) & (near <= high)).equal((raw_low <= near) & (near <= raw_high))


@pytest.mark.parametrize(("logit", "ends"), [(-20.0, [1, 0]), (20.0, [5, 4])])
def test_an_empty_interval_at_a_bound_stays_empty(logit, ends):
    post = posterior(lambda f: d.Binomial(5, logits=f), 1)
    narrowed = Conformal(0.9, torch.tensor([-0.25]), post.predict)
    assert [end.item() for end in narrowed(torch.tensor([[logit]]))] == ends
