"""Successes out of a number of trials that the model hands on."""

import math
import warnings

import pytest
import torch
from helpers import mlp, quick
from scipy import stats
from torch import distributions as d
from torch import nn

from ngld_nb import Posterior

with torch.random.fork_rng():
    torch.manual_seed(0)
    TRIALS = torch.cat([torch.ones(1), torch.randint(0, 60, [399])])
    X = torch.stack([5 + 3 * torch.randn(400), TRIALS], 1)
    LOGITS = (X[:, 0] - 5) / 3
    Y = d.Binomial(TRIALS, logits=LOGITS).sample()
TRAIN, TEST = (X[:200], Y[:200]), (X[200:], Y[200:])


def binomial(f):
    return d.Binomial(f[:, 1], logits=f[:, 0])


def beside(net, x):
    return torch.cat([net(x[:, :1]), x[:, 1:]], 1)


def line():
    return nn.Linear(1, 1)


def fitted(data=TRAIN, **options):
    return quick(line, data, **{"likelihood": binomial, "forward": beside} | options)


@pytest.mark.parametrize("method", ["langevin", "hmc", "ensemble", "laplace"])
def test_each_row_has_its_own_number_of_trials(method):
    with warnings.catch_warnings(action="error"):
        post = fitted(method=method, validation=TEST)
    truth = -d.Binomial(TRIALS, logits=LOGITS).log_prob(Y)[200:].mean()
    assert post.predict(TEST[0]).report(TEST[1])["nll"] < truth + 0.05


def test_a_loaded_posterior_scores_and_bounds_each_row_by_its_own_trials(tmp_path):
    fitted().save(tmp_path / "post.pt")
    post = Posterior.load(tmp_path / "post.pt", line(), likelihood=binomial, forward=beside)
    post.draws(0 * X)  # what it first meets must not matter
    low, high = post.conformal(*TEST, level=0.99)(X)
    assert (low >= 0).all() and (high <= TRIALS).all() and (high == TRIALS).sum() > 20
    assert post.to_arviz(*TRAIN)["observed_data"]["y"].values.tolist() == Y[:200].tolist()


def test_the_gain_is_on_one_share_for_all_rows_with_their_own_trials():
    post, (x, y) = fitted(), TEST
    pooled = stats.binom.logpmf(y, x[:, 1], y.sum() / x[:, 1].sum()).mean()
    gain = post.predict(x).log_prob(y).mean() - pooled
    assert post.diagnose(x, y=y).gain == pytest.approx(float(gain), abs=0.01)


def test_a_dose_that_is_handed_on_too_is_not_given_to_the_constant():
    def forward(net, x):
        return torch.cat([net(0 * x[:, :1]), x], 1)

    def likelihood(f):
        return d.Binomial(f[:, 3], logits=f[:, 0] + f[:, 1] * f[:, 2])

    post = quick(lambda: nn.Linear(1, 2), TRAIN, likelihood=likelihood, forward=forward)
    assert post.diagnose(TEST[0], y=TEST[1]).gain > 1


def test_more_successes_than_trials_are_refused_wherever_they_are():
    y = Y.clone()
    row = int((TRIALS == 7).nonzero()[-1])
    y[row] = 8
    post, words = fitted(), "cannot give, as in the target 8.0"
    for call in [
        lambda: fitted((X, y), batch_size=32),
        lambda: fitted(validation=(X, y)),
        lambda: post.predict(X[row - 1 :]).report(y[row - 1 :]),
        lambda: post.diagnose(X, y=y),
        lambda: post.to_arviz(X, y),
    ]:
        with pytest.raises(ValueError, match=words) as caught:
            call()
        assert len(str(caught.value)) < 300


@pytest.mark.parametrize("passed", [torch.round, torch.square, lambda n: n.long().float()])
def test_the_trials_keep_their_units_even_if_the_network_reads_them(passed):
    def forward(net, x):
        return torch.cat([net(x), passed(x[:, 1:])], 1)

    with warnings.catch_warnings(action="ignore"):  # the run is too short to learn from
        post = quick(lambda: mlp(2, 1), TRAIN, likelihood=binomial, forward=forward, steps=100)
    assert post.draws(X)[0, 0, :, 1].equal(passed(TRIALS))


def test_a_gap_may_be_in_a_row_with_few_trials():
    y = torch.stack([Y.where(TRIALS > 10, math.nan), TRIALS - Y], 1)
    with pytest.warns(UserWarning, match="are NaN"):
        post = quick(
            lambda: nn.Linear(1, 2),
            (X, y),
            likelihood=lambda f: d.Binomial(f[:, 2:], logits=f[:, :2]),
            forward=beside,
        )
    assert (post.draws(X).mean((0, 1))[:, 0] - LOGITS).abs().mean() < 0.05
    assert post.diagnose(X, y=y).gain > 1


def test_large_trials_get_a_warning_only_if_a_layer_reads_them():
    x = X * torch.tensor([1, 100])
    y = d.Binomial(x[:, 1], logits=LOGITS).mean.round()
    with warnings.catch_warnings(action="error"):
        fitted((x, y), method="map")
    with pytest.warns(UserWarning) as heard:
        options = {"likelihood": binomial, "method": "map"}
        quick(
            lambda: mlp(2, 1),
            (x, y),
            forward=lambda m, x: torch.cat([m(x), x[:, 1:]], 1),
            **options,
        )
    assert any("scaled copy" in str(each.message) for each in heard)
