"""Outputs that are data: a number of trials, or an error bar."""

import math
import warnings

import pytest
import torch
from helpers import mlp, quick
from scipy import optimize, stats
from torch import distributions as d
from torch import nn

from ngld_nb import Posterior
from ngld_nb.target.given import given_outputs
from ngld_nb.target.likelihoods import Own
from ngld_nb.target.network import Network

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
    low, high = post.conformal(*TEST, level=0.99)(X)
    assert (low >= 0).all() and (high <= TRIALS).all() and (high == TRIALS).sum() > 20
    assert post.to_arviz(*TRAIN)["observed_data"]["y"].values.tolist() == Y[:200].tolist()


def test_the_gain_is_on_one_share_for_all_rows_with_their_own_trials():
    post, (x, y) = fitted(), TEST
    pooled = stats.binom.logpmf(y, x[:, 1], y.sum() / x[:, 1].sum()).mean()
    gain = post.predict(x).log_prob(y).mean() - pooled
    assert post.diagnose(x, y=y).gain == pytest.approx(float(gain), abs=0.01)


def test_error_bars_alone_are_no_skill():
    torch.manual_seed(0)
    bars = torch.randn(400).exp()
    x, y = torch.stack([torch.randn(400), bars], 1), bars * torch.randn(400)
    with pytest.warns(UserWarning, match="no better than ignoring the inputs"):
        post = fitted((x[:200], y[:200]), likelihood=lambda f: d.Normal(f[:, 0], f[:, 1]))
    best = optimize.minimize_scalar(lambda m: -stats.norm.logpdf(y[200:], m, bars[200:]).mean())
    gain = post.predict(x[200:]).log_prob(y[200:]).mean() + best.fun
    assert post.diagnose(x[200:], y=y[200:]).gain == pytest.approx(float(gain), abs=0.01)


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
def test_a_given_column_keeps_its_units_even_if_the_network_reads_it(passed):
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


@pytest.mark.parametrize(
    "second", [lambda f: f.exp(), lambda f: (f - 100).relu(), lambda f: f.clamp(0.5, 0.6)]
)
def test_an_output_that_is_learnt_dead_or_clamped_is_not_given(second):
    torch.manual_seed(0)
    network = Network(line(), lambda net, x: torch.cat([net(x), second(net(x))], 1))
    assert given_outputs(network, Own(binomial), X[:, :1]) is None
