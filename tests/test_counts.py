"""Counts that vary more than their mean."""

import warnings

import numpy as np
import pytest
import torch
from helpers import mlp, quick
from scipy import stats
from torch import nn

from ngld_nb import Posterior

NAME = "negative_binomial"
rng = np.random.default_rng(0)
X = rng.normal(size=(900, 2))
SHAPE = np.exp(0.8 * X[:, 0])


def counts(level, sigma):
    rng = np.random.default_rng(1)
    return rng.poisson(level * SHAPE * rng.gamma(sigma**-2, sigma**2, len(X)))


def sigmas(post):
    found = post.predict(np.zeros((1, 2)))
    return ((found.noise_std.square() - found.samples).sqrt() / found.samples).flatten(1).mean(0)


@pytest.mark.parametrize(("level", "sigma"), [(2, 1.0), (1e5, 0.2)])
def test_the_spread_is_learnt_and_the_intervals_are_the_mixtures(level, sigma):
    y = counts(level, sigma)
    post = quick(lambda: nn.Linear(2, 1), (X[:500], y[:500]), likelihood=NAME, steps=600)
    assert sigmas(post).item() == pytest.approx(sigma, rel=0.2)
    found = post.predict(X[500:])
    assert (found.mean / (level * torch.tensor(SHAPE[500:]))).log().abs().mean() < 0.15
    assert found.report(y[500:])["coverage"] > 0.95 - 4 * (0.95 * 0.05 / 400) ** 0.5
    mean, variance = found.samples.double(), found.noise_std.double().square()
    law = stats.nbinom(mean**2 / (variance - mean), mean / variance)
    for end, p in zip(found.interval(0.9), [0.05, 0.95], strict=True):
        assert (law.cdf(end).mean(0) >= p - 1e-5).all()
        assert (law.cdf(end - 1).mean(0) < p + 1e-5).all()


def test_each_target_has_its_own_spread_which_survives_saving(tmp_path):
    y = np.stack([counts(20, 0.3), counts(5, 1.2)], 1).astype(float)
    y[::7, 0] = np.nan
    with pytest.warns(UserWarning, match="are NaN"):
        post = quick(lambda: nn.Linear(2, 2), (X, y), likelihood=NAME, steps=600)
    assert sigmas(post).tolist() == pytest.approx([0.3, 1.2], rel=0.15)
    post.save(tmp_path / "post.pt")
    loaded = Posterior.load(tmp_path / "post.pt", nn.Linear(2, 2))
    assert loaded.predict(X[:20]).report(y[:20]) == post.predict(X[:20]).report(y[:20])


@pytest.mark.parametrize("method", ["langevin", "ensemble"])
def test_poisson_warns_only_of_counts_that_vary_more(method):
    options = {"likelihood": "poisson", "method": method}
    with pytest.warns(UserWarning, match=NAME):
        quick(lambda: mlp(2, 1), (X, counts(3, 0.8)), **options)
    with warnings.catch_warnings(action="error"):
        quick(lambda: mlp(2, 1), (X, counts(3, 0.01)), **options)


def test_diagnose_names_the_row_whose_mean_is_wild():
    y = counts(3, 0.5)
    post = quick(lambda: nn.Linear(2, 1), (X[:500], y[:500]), likelihood=NAME)
    x = X[500:].copy()
    assert "Do not rely" not in post.diagnose(x, y=y[500:]).advice
    x[17, 0] = 10
    assert "row 17 makes 100%" in post.diagnose(x, y=y[500:]).advice


def test_sequences_of_several_counts_beat_a_constant():
    y = np.stack([counts(20, 0.3), counts(5, 0.3)], 1).reshape(-1, 6, 2)
    x = X.reshape(-1, 6, 2)
    with warnings.catch_warnings(action="error"):
        post = quick(lambda: nn.Linear(2, 2), (x[:100], y[:100]), likelihood=NAME)
    assert post.diagnose(x[100:], y=y[100:]).gain > 3


def test_dropouts_own_noise_is_not_taken_for_spread_counts():
    options = {"likelihood": "poisson", "method": "dropout", "steps": 1000}
    with warnings.catch_warnings(action="error"):
        quick(lambda: mlp(2, 1), (X, counts(1e4, 1e-4)), **options)
