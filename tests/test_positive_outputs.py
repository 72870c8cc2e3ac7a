"""Models whose last activation keeps a rate or a scale positive."""

import warnings
from functools import partial
from unittest.mock import patch

import pytest
import torch
from helpers import draw
from torch import nn
from torch.distributions import Categorical, Gamma, MixtureSameFamily, Normal, Poisson
from torch.nn.functional import softplus

from ngld_nb import fit
from ngld_nb.methods.descent import set_back
from ngld_nb.target import assemble
from ngld_nb.target.baseline import constant_score
from ngld_nb.target.constants import scores_in_range
from ngld_nb.target.far_targets import within_reach
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.starts import Maker

X = draw(600, 3, seed=0)
LOG_RATE = 0.6 * X[:, 0] + 0.5 * (2 * X[:, 1]).sin()
QUICK = {"chains": 2, "samples": 10, "progress": False}


def counts_at(rate):
    return torch.poisson(rate, generator=torch.Generator().manual_seed(1))


def poisson(rate):
    return Poisson(rate.flatten())


def network(*end):
    return nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1), *end)


class MeanAndNoise(nn.Module):
    def __init__(self, end, noise_first):
        super().__init__()
        self.mean, self.noise = nn.Linear(3, 1), nn.Linear(3, 1)
        self.end, self.noise_first = end, noise_first

    def forward(self, x):
        if self.noise_first:
            noise = self.end(self.noise(x))
            return torch.cat([self.mean(x), noise], 1)
        return torch.cat([self.mean(x), self.end(self.noise(x))], 1)


@pytest.mark.parametrize("noise_first", [False, True])
@pytest.mark.parametrize(
    ("end", "likelihood", "warns"),
    [
        (softplus, "heteroscedastic", True),
        (torch.exp, "heteroscedastic", True),
        (lambda s: 0.01 + softplus(s), "heteroscedastic", True),
        (lambda s: softplus(s).log().clamp(-7, 3), "heteroscedastic", False),
        (torch.clone, "heteroscedastic", False),
        (softplus, "robust", False),
    ],
)
def test_a_standard_deviation_in_place_of_its_log_is_warned_of(end, likelihood, warns, noise_first):
    options = {"likelihood": likelihood, "method": "ensemble", "steps": 100} | QUICK
    with warnings.catch_warnings(record=True, action="always") as heard:
        fit(lambda: MeanAndNoise(end, noise_first), (X, LOG_RATE), **options)
    assert any("never negative" in str(each.message) for each in heard) == warns


@pytest.mark.parametrize("start", [0.01, 30.0, 500.0])
def test_the_constant_to_beat_does_not_depend_on_the_model(start):
    y = counts_at(torch.full([600], 4.0))
    score = constant_score(likelihood_of(poisson), [torch.full([600], start)], [y])
    assert abs(score.mean() - Poisson(y.mean()).log_prob(y).mean()) < 1e-3


@pytest.mark.parametrize("method", ["langevin", "ensemble"])
def test_a_rare_event_is_learnt_under_a_large_exposure(method):
    exposure = (8 + draw(600, seed=2)).exp()
    rate = exposure * (LOG_RATE - 7).exp()
    x, y = {"x": X, "exposure": exposure}, counts_at(rate)

    def forward(net, inputs):
        return net(inputs["x"])[:, 0].exp() * inputs["exposure"]

    options = {"likelihood": poisson, "forward": forward, "method": method, "steps": 600}
    with warnings.catch_warnings(action="ignore"):
        post = fit(network, (x, y), **options, **QUICK)
    assert post.predict(x).report(y)["nll"] < 0.1 - Poisson(rate).log_prob(y).mean()


def test_adam_comes_back_from_a_rate_of_zero():
    y = counts_at(400 * LOG_RATE.exp())
    options = {"likelihood": poisson, "method": "ensemble", "steps": 1500, "chains": 5}
    with patch("ngld_nb.methods.descent.set_back", wraps=set_back) as setting_back:
        post = fit(lambda: network(nn.Softplus()), (X, y), **QUICK | options)
    assert setting_back.called
    assert post.predict(X).report(y)["rmse"] < y.std() / 3


def test_a_negative_shape_is_a_wall_although_its_formula_is_finite():
    law, y = likelihood_of(lambda f: Gamma(f[:, 0], f[:, 1])), torch.ones(1)
    scores = partial(scores_in_range, law, torch.tensor([[-0.5, 1.0]]), None, y)
    assert scores(walled=False).isfinite() and scores(walled=True).isnan()


@pytest.mark.parametrize(("centre", "scale"), [(50.0, 5.0), (0.0, 0.001)])
def test_a_scale_that_the_model_keeps_positive_does_not_break_the_start(centre, scale):
    def forward(net, x):
        mean, log_std = net(x).unbind(1)
        return torch.stack([mean, log_std.exp()], 1)

    y = centre + scale * draw(600, seed=3)
    options = {"likelihood": lambda f: Normal(*f.unbind(1)), "forward": forward, "steps": 1500}
    with warnings.catch_warnings(action="ignore"):
        post = fit(lambda: nn.Linear(3, 2), (X, y), **options, **QUICK)
    assert (post.predict(X).mean.mean() - centre).abs() < 3 * scale


def test_a_mixture_starts_with_all_its_components():
    def forward(net, x):
        logits, means, log_stds = net(x).chunk(3, 1)
        return torch.stack([logits.softmax(1), means, log_stds.exp()], 1)

    def mixture(f):
        return MixtureSameFamily(Categorical(f[:, 0]), Normal(f[:, 1], f[:, 2]))

    data, law = (X, 10 + 3 * draw(600, seed=3).sign() + X[:, 0]), likelihood_of(mixture)
    problem = assemble(
        Maker(lambda: nn.Linear(3, 9), forward, 0), data, law, chains=2, batch_size=None
    )
    assert within_reach(problem.target, problem.weights)["bias"].equal(problem.weights["bias"])
