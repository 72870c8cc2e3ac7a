"""Offsets, gates and bounds keep their meaning when rescaled, and far targets are reached."""

import warnings
from unittest.mock import patch

import pytest
import torch
from helpers import Custom, after_any_trial, assert_resumes, draw, mlp
from torch import nn
from torch.nn.functional import softplus

from ngld_nb import fit
from ngld_nb.posterior import readings
from ngld_nb.target import far_targets, own_units, rescaling

QUICK = {"likelihood": "gaussian", "steps": 600, "chains": 1, "samples": 20, "progress": False}
Z = draw(400, 2, seed=0)
NOISE = draw(400, 1, seed=1)
B = 50 + 10 * draw(400, 1, seed=2).clamp(-3, 3)
X = torch.cat([B, 1000 + 100 * Z], 1)
SIGNAL = Z[:, :1].tanh() + 0.5 * Z[:, 1:]

# How the column b meets the network's output f; the true f; the noise.
FORMS = {
    "a baseline": (lambda b, f: b + f, 30 * SIGNAL, 1),
    "a small baseline": (lambda b, f: -0.1 * b + f, 30 * SIGNAL, 0.5),
    "a formula": (lambda b, f: 20 * b.log() + f, 3 * SIGNAL, 0.1),
    "a large formula": (lambda b, f: b**2 + f, 500 * SIGNAL, 10),
    "a gate": (lambda b, f: b * f, 3000 + 500 * SIGNAL, 500),
    "a positive gate": (lambda b, f: b * softplus(f), SIGNAL, 1),
    "both": (lambda b, f: b + b.sqrt() * f, SIGNAL, 0.2),
    "a proportion": (lambda b, f: f.sigmoid(), SIGNAL, 0.01),
    "a rating": (lambda b, f: 1 + 4 * f.sigmoid(), SIGNAL, 0.04),
    "a price": (lambda b, f: softplus(f), 3000 + 700 * SIGNAL, 20),
}


def fitted(name, **options):
    form, f, noise = FORMS[name]

    def make():
        return Custom(lambda m, x: form(x[:, :1], m.net(x[:, 1:])), net=mlp(2, 1))

    return fit(make, (X[:200], (form(B, f) + noise * NOISE)[:200]), **QUICK | options)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", FORMS)
def test_the_truth_is_found_to_within_the_noise(name):
    form, f, noise = FORMS[name]
    errors = fitted(name).predict(X[200:]).mean - form(B, f)[200:]
    assert errors.abs().median() < noise / 2


@pytest.mark.parametrize("likelihood", ["gaussian", "student"])
def test_a_baseline_has_the_slope_1_in_every_sample(likelihood):
    post = fitted("a baseline", likelihood=likelihood)
    shifts = post.draws(X + torch.tensor([100.0, 0, 0])) - post.draws(X)
    torch.testing.assert_close(shifts, torch.full_like(shifts, 100))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("a baseline", patch.object(own_units, "roles_of", return_value=None)),
        ("a gate", patch.object(own_units, "roles_of", return_value=None)),
        ("a price", patch.object(rescaling, "for_range", return_value=[])),
        ("a large formula", patch.object(far_targets, "head_of", return_value=None)),
        ("a gate", None),
    ],
)
def test_a_resumed_run_keeps_to_the_rule_that_it_began_under(name, rule, tmp_path):
    def run(**options):
        return fitted(name, **options).draws(X)

    assert_resumes(run, tmp_path, rule, after_any_trial)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_forecaster_follows_a_level_that_it_never_saw():
    steps = torch.arange(200.0)
    series = 500 + steps + 30 * steps.sin() + NOISE[:200, 0]
    x, y = series.unfold(0, 8, 1).split([6, 2], 1)

    def make():
        return Custom(lambda m, x: x[:, -1:] + m.net(x - x[:, -1:]), net=nn.Linear(6, 2))

    post = fit(make, (x, y), **QUICK)
    assert post.predict(x + 5000).report(y + 5000)["rmse"] < 3


def test_each_state_keeps_the_scale_of_its_own_target():
    x = Z * torch.tensor([1000, 0.001])
    y = x + 0.5 * Z.flip(1) * x.std(0) + 0.01 * NOISE * x.std(0)
    post = fit(lambda: Custom(lambda m, x: x + m.net(x), net=nn.Linear(2, 2)), (x, y), **QUICK)
    assert ((post.predict(x).mean - y).std(0) < 0.012 * x.std(0)).all()


# Each looks as if it had units of its own, and needs standardised columns.
STANDARD = {
    "a skip": (lambda m, x: x[:, :1] + m.net(x), lambda z: z[:, 1:]),
    "a skip alone": (lambda m, x: x[:, :1] + m.net(x * torch.tensor([0, 1])), lambda z: z[:, :1]),
    "an effect": (
        lambda m, x: m.net.bias + x[:, :1] * m.other(x[:, 1:]),
        lambda z: z[:, :1] * z[:, 1:],
    ),
    "positive weights": (lambda m, x: x @ m.net.weight.exp().T, lambda z: z[:, :1] + z[:, 1:]),
    "an overflow": (lambda m, x: m.net(x) + (x[:, :1] / 9).exp(), lambda z: z[:, 1:]),
}


@pytest.mark.filterwarnings("ignore:The model multiplies")
@pytest.mark.parametrize("name", STANDARD)
def test_a_model_that_was_meant_for_standardised_columns_still_gets_them(name):
    forward, truth = STANDARD[name]

    def make():
        return Custom(forward, net=nn.Linear(2, 1), other=nn.Linear(1, 1))

    x, y = 2000 + Z * torch.tensor([100, 0.1]), truth((Z - Z.mean(0)) / Z.std(0)) + 0.1 * NOISE
    assert fit(make, (x, y), **QUICK).predict(x).report(y)["rmse"] < 0.11


def test_a_run_in_the_units_that_won_the_trial_resumes_without_one(tmp_path):
    def run(**options):
        return fit(make, (1e3 * Z, Z[:, :1] + NOISE), **QUICK | options).draws(Z)

    def make():
        return Custom(lambda m, x: x[:, :1] + m.net(x[:, 1:]), net=nn.Linear(1, 1))

    with patch.object(readings, "trial_loss", wraps=readings.trial_loss) as trials:
        assert_resumes(run, tmp_path, stops=after_any_trial)
    assert trials.call_count == 2 * 2


def test_a_plain_network_has_no_trial():
    with patch.object(readings, "trial_loss") as trials:
        fit(lambda: mlp(3, 1), (X, SIGNAL), **QUICK | {"steps": 100})
    trials.assert_not_called()


def test_an_exposure_may_be_logged_within_the_model():
    def make():
        return Custom(lambda m, x: m.net(x[:, 1:]) + x[:, :1].log(), net=nn.Linear(2, 1))

    rate = B * (0.5 * Z[:, :1]).exp()
    post = fit(make, (X, torch.poisson(rate)), **QUICK | {"likelihood": "poisson"})
    torch.testing.assert_close(post.predict(X).mean, rate, rtol=0.1, atol=0)


def warnings_of(make, data, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(make, data, **QUICK | {"steps": 100} | options)
    return " ".join(str(each.message) for each in caught)


def test_targets_beyond_a_bound_are_warned_of():
    assert "between 0 and 1" in warnings_of(lambda: mlp(3, 1).append(nn.Sigmoid()), (X, B))


@pytest.mark.parametrize("last", [nn.Softplus, nn.ReLU, nn.Identity])
def test_a_rate_in_place_of_its_logarithm_is_warned_of(last):
    data = Z, torch.poisson(Z[:, :1].exp())
    found = warnings_of(lambda: mlp(2, 1).append(last()), data, likelihood="poisson")
    assert ("as if it were a rate" in found) == (last is not nn.Identity)


@pytest.mark.parametrize(("x", "is_warned"), [(X, True), (Z, False)])
def test_a_new_model_that_is_passed_as_trained_is_warned_of_on_large_inputs(x, is_warned):
    found = warnings_of(mlp(x.shape[1]), (x, (NOISE[:, 0] > 0).long()), likelihood="categorical")
    assert ("lambda: Net()" in found) == is_warned


@pytest.mark.parametrize("options", [{}, {"params": "last_layer"}, {"method": "ensemble"}])
def test_a_model_that_is_passed_as_it_is_reaches_large_targets(options):
    y = 5000 + 1000 * Z[:, :1] + 100 * NOISE
    post = fit(nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 1)), (Z, y), **QUICK | options)
    assert post.predict(Z).report(y)["rmse"] < 120
    assert (post.model(Z)[:, :1] - y).std() < 150  # so it is still in the data's units


@pytest.mark.parametrize(("likelihood", "targets"), [("heteroscedastic", 1), ("gaussian", 2)])
def test_outputs_of_very_different_sizes_are_warned_of(likelihood, targets):
    y = (Z * torch.tensor([1000, 1]))[:, :targets]
    assert "One prior suits them badly" in warnings_of(mlp(2, 2), (Z, y), likelihood=likelihood)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_trained_layer_that_is_merely_wrong_is_not_stretched():
    model = nn.Linear(2, 1)
    model.weight.data = torch.tensor([[-500.0, 0]])
    with patch.object(far_targets, "stretched") as stretched:
        fit(model, (Z, 1000 * Z[:, :1]), **QUICK | {"steps": 100})
    stretched.assert_not_called()
