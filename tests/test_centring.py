"""Models with many inputs and few rows: the centred prior, and the wide start."""

from unittest.mock import patch

import pytest
import torch
from conftest import ROOT
from helpers import Custom, assert_resumes, draw
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import Posterior, fit
from ngld_nb.posterior.storage import read
from ngld_nb.target import assemble
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.stand_in import has_clear_signal
from ngld_nb.target.starts import Maker

pytestmark = pytest.mark.filterwarnings("ignore:This posterior (predicts no better|is right on)")


CENTRES = 0.35 * draw(8, 120, seed=0)


def rows_of(counts, seed):
    y = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    order = draw(len(y), seed=seed).argsort()
    return 2 + CENTRES[y[order]] + draw(len(y), 120, seed=seed), y[order]


X, Y = rows_of([5] * 8, seed=1)
TEST = rows_of([100] * 8, seed=2)


def head(classes=8):
    return nn.Linear(120, classes)


def quick(make=head, data=(X, Y), **options):
    usual = {"steps": 600, "chains": 2, "samples": 40, "standardise": False, "progress": False}
    return fit(make, data, **usual | options)


def nll(post, test=TEST):
    return post.predict(test[0]).report(test[1])["nll"]


def uncentred():
    return patch("ngld_nb.posterior.planning.centring_for", return_value=None)


def test_neither_the_offset_nor_the_scale_of_the_features_matters():
    plain = nll(quick(calibrate=False))  # an exponent from 40 rows would vary more by chance
    for scale, shift in [(0.01, 0.0), (1.0, -2.0), (1.0, 5.0)]:
        post = quick(data=(scale * X + shift, Y), calibrate=False)
        assert nll(post, (scale * TEST[0] + shift, TEST[1])) == pytest.approx(plain, abs=0.08)
    usual = nll(quick())
    with uncentred():
        assert usual < 2 / 3 * nll(quick())


@pytest.mark.parametrize("signal", [1.0, 0.0], ids=["with a signal", "without"])
def test_a_rare_class_stays_rare(signal):
    y = (torch.arange(80) < 4).float()
    x = draw(80, 120, seed=3) + signal * y[:, None] * CENTRES[0]
    post = quick(lambda: head(1), (x, y), likelihood="bernoulli", standardise=True)
    assert 0.02 < post.predict(draw(500, 120, seed=4)).probs.mean() < 0.15


def test_the_bias_makes_a_class_rare_without_widening_the_weights():
    x, y = draw(300, 120, seed=3), (torch.arange(300) < 9).float()
    post = quick(lambda: head(1), (x, y), likelihood="bernoulli")
    stds = post.run["prior_std"]
    assert stds["bias"] > 2 and stds["weight"] * 120**0.5 < 2


def test_random_labels_get_nearly_even_odds():
    def score():
        post = quick(lambda: head(2), (X, torch.arange(40) % 2))
        return nll(post, (TEST[0], torch.arange(800) % 2))

    with patch("ngld_nb.methods.centring.has_clear_signal", return_value=True):
        as_if_clear = score()
    assert score() < min(0.74, as_if_clear)


FACTORS = draw(600, 8, seed=6)
FEATURES = FACTORS @ CENTRES + 0.5 * draw(600, 120, seed=7)


@pytest.mark.parametrize("level", [0.1, 30.0])
def test_counts_far_from_1_are_predicted_nearly_as_the_true_rates_would(level):
    rates = level * (0.3 * FACTORS[:, 0]).exp()
    y = torch.poisson(rates)
    post = quick(lambda: head(1), (FEATURES[:100], y[:100]), likelihood="poisson")
    best = -torch.distributions.Poisson(rates).log_prob(y)[100:].mean()
    assert nll(post, (FEATURES[100:], y[100:])) < best + 0.15


def test_a_head_that_is_passed_whole_reaches_targets_far_from_zero():
    y = 400 + 20 * FACTORS[:, 0] + 5 * torch.randn(600)
    post = quick(head(1), (FEATURES[:60], y[:60]), likelihood="gaussian", steps=2000)
    found = post.predict(FEATURES[60:]).report(y[60:])
    assert found["rmse"] < 8 and found["coverage"] > 0.88


def test_the_samples_follow_the_prior_that_the_run_reports():
    """Along directions in which no two rows differ, the posterior is the prior."""
    post = quick(steps=3000, samples=150)
    assert not post.run["shaped"]
    unseen = torch.linalg.svd(X - X.mean(0)).Vh[40:]
    weights = torch.stack([sample["tensors"]["weight"] for sample in post._samples])
    biases = torch.stack([sample["tensors"]["bias"] for sample in post._samples])
    stds = post.run["prior_std"]
    assert (weights @ unseen.T).std() == pytest.approx(stds["weight"], rel=0.03)
    at_the_mean = (weights @ X.mean(0) + biases).mean(1)  # the softmax ignores this too
    assert at_the_mean.std() * 8**0.5 == pytest.approx(stds["bias"], rel=0.2)


def test_a_trained_classifier_with_many_rows_keeps_the_plain_prior():
    many = rows_of([20] * 8, seed=5)
    new = quick(head(), many, steps=200)
    assert new.run["centred"] and not quick(new.model, many, steps=200).run["centred"]


def on_a_frozen_backbone():
    return nn.Sequential(nn.LayerNorm(120).requires_grad_(False), head())


CENTRED = {
    "a frozen backbone": lambda: quick(on_a_frozen_backbone()),
    "a loader": lambda: quick(data=DataLoader(TensorDataset(X, Y), 8, shuffle=True)),
    "batches": lambda: quick(batch_size=20),
    "hmc": lambda: quick(method="hmc"),
    "float64": lambda: quick(lambda: head().double()),
    "a trained head": lambda: quick(quick(method="ensemble", chains=1).model),
    "cold": lambda: quick(temperature=0.1, validation=rows_of([5] * 8, seed=5)),
    "auto": lambda: quick(temperature="auto", validation=rows_of([5] * 8, seed=5)),
}


@pytest.mark.parametrize("name", CENTRED)
def test_the_samples_are_weights_of_the_users_own_model(name):
    post = CENTRED[name]()
    assert post.run["centred"] and post.predict(TEST[0]).report(TEST[1])["accuracy"] > 0.5


def reading_its_bias():
    return Custom(lambda m, x: m.net(x) * m.net.bias.exp(), net=head())


def before_a_frozen_layer():
    return nn.Sequential(head(), nn.Tanh(), nn.Linear(8, 8).requires_grad_(False))


PLAIN = {
    "a bias that is read twice": (reading_its_bias, (X, Y), {}),
    "no bias": (lambda: nn.Linear(120, 8, bias=False), (X, Y), {}),
    "a hidden layer": (before_a_frozen_layer, (X, Y), {}),
    "two layers": (lambda: nn.Sequential(head(), nn.Tanh(), nn.Linear(8, 8)), (X, Y), {}),
    "heavy tails": (lambda: head(1), (X, X[:, 0]), {"likelihood": "student"}),
    "a constant target": (lambda: head(1), (X, 0 * X[:, 0]), {"likelihood": "gaussian"}),
    "a stated prior": (head, (X, Y), {"prior": 0.3}),
    "a method that trains": (head, (X, Y), {"method": "laplace"}),
    "few columns": (lambda: nn.Linear(99, 8), (X[:, :99], Y), {}),
    "constant inputs": (head, (torch.full_like(X, 0.1), Y), {}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", PLAIN)
def test_otherwise_the_prior_is_plain(name):
    make, data, options = PLAIN[name]
    assert not quick(make, data, steps=100, **options).run["centred"]


@pytest.mark.parametrize("began", [uncentred(), None], ids=["plain", "centred"])
def test_a_resumed_run_keeps_the_prior_that_it_began_with(began, tmp_path):
    assert_resumes(lambda **options: quick(**options).draws(X), tmp_path, began)


def test_a_file_of_format_5_predicts_what_it_did():
    path = ROOT / "tests/formats/v5-centred.pt"
    post = Posterior.load(path, head())
    (sample,) = read(path)["samples"]
    logits = nn.functional.linear(X, sample["tensors"]["weight"], sample["tensors"]["bias"])
    torch.testing.assert_close(post.draws(X)[0, 0], logits)
    assert post.run["centred"] and post.predict(X).report(Y)["accuracy"] == pytest.approx(0.725)


@pytest.mark.parametrize("name", ["v2-unfinished/posterior.pt", "v4-shaped.pt"])
def test_a_run_of_an_earlier_format_was_not_centred(name):
    assert read(ROOT / "tests/formats" / name)["posterior"]["run"]["centred"] is False


def mlp(classes=8):
    return nn.Sequential(nn.Linear(120, 16), nn.ReLU(), nn.Linear(16, classes))


def test_a_network_starts_wide_on_few_rows_only_if_they_hold_a_signal():
    def both(make, y):
        wide = quick(make, (X, y), standardise=True, steps=1500)
        with patch("ngld_nb.target.may_stall_on_few_rows", return_value=False):
            return wide, quick(make, (X, y), standardise=True, steps=1500)

    wide, narrow = both(mlp, Y)
    assert nll(wide) < 0.8 * nll(narrow)
    wide, narrow = both(lambda: mlp(2), torch.arange(40) % 2)
    assert wide.draws(X).equal(narrow.draws(X))


def test_a_signal_that_is_clear_but_faint_gets_no_wide_start():
    x = FEATURES[:150]
    y = torch.bernoulli(FACTORS[:150, 0].sigmoid()).long()
    law = likelihood_of("categorical")
    problem = assemble(Maker(lambda: mlp(2), None, 0), (x, y), law, chains=1, batch_size=None)
    assert has_clear_signal(law, problem.target.data.examples)
    assert not problem.target.prior.may_stall
