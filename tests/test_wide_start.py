"""The default prior finds structure that no straight line hints at."""

import math

import pytest
import torch
from torch import nn

from ngld_nb import fit
from ngld_nb.methods import wide_start
from ngld_nb.methods.langevin import Langevin
from ngld_nb.target import assemble
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.priors import VARIANCES
from ngld_nb.target.starts import Maker

QUIET = {"samples": 20, "progress": False}


def mlp(inputs, outputs, width=32):
    hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def sine_error(**options):
    torch.manual_seed(0)
    x = 4 * torch.rand(50, 1) - 2
    y = (4 * x).sin() + 0.2 * torch.randn(50, 1)
    post = fit(lambda: mlp(1, 1, 16), (x, y), likelihood="gaussian", **QUIET, **options)
    return post.predict(x).report((4 * x).sin())["rmse"]


def test_a_sine_is_not_taken_for_noise():
    assert sine_error(steps=4000) < 0.25


@pytest.mark.filterwarnings("ignore:With .* optimised weights")
def test_an_optimiser_gets_no_room_to_fit_the_noise():
    x = torch.randn(1200, 10)
    y = (x[:, 0] + x[:, 1] + 1.5 * torch.randn(1200) > 0).long()

    def make():
        return nn.Sequential(nn.Linear(10, 50), nn.Tanh(), nn.Linear(50, 2))

    post = fit(make, (x[:200], y[:200]), method="map", steps=2000, **QUIET)
    assert post.predict(x[200:]).report(y[200:])["nll"] < math.log(2)


def test_nor_does_a_cold_chain():
    x = torch.randn(1100, 10)
    y = x[:, :1] + torch.randn(1100, 1)
    options = {"likelihood": "gaussian", "temperature": 0.3, "steps": 4000}
    post = fit(lambda: mlp(10, 1), (x[:100], y[:100]), **options, **QUIET)
    assert post.predict(x[100:]).report(y[100:])["nll"] < 2  # the truth's is 1.42


def test_from_a_narrow_start_it_is_and_the_advice_works(monkeypatch):
    monkeypatch.setattr(wide_start, "ROOM", 1.0)
    with pytest.warns(UserWarning, match="wiggly function.*prior=1"):
        assert sine_error(steps=4000) > 0.5
    assert sine_error(steps=4000, prior=1) < 0.25


def test_a_parity_is_learnt():
    x = 2 * torch.rand(900, 6) - 1
    y = (x[:, :4] > 0).sum(1) % 2
    post = fit(lambda: mlp(6, 2), (x[:400], y[:400]), **QUIET)
    assert post.predict(x[400:]).report(y[400:])["accuracy"] > 0.75


def test_the_prior_narrows_again_on_noise():
    x, y = torch.randn(1200, 3), torch.randn(1200, 1)
    with pytest.warns(UserWarning, match="no better than ignoring"):
        post = fit(lambda: mlp(3, 1), (x[:200], y[:200]), likelihood="gaussian", **QUIET)
    defaults = 2 / 4, 2 / 33, 2 / 33
    learnt = [post.run["prior_std"][f"{layer}.weight"] ** 2 for layer in (0, 2, 4)]
    assert math.prod(learnt) < 10 * math.prod(defaults)
    truth = -torch.distributions.Normal(0, 1).log_prob(y[200:]).mean()
    assert post.predict(x[200:]).report(y[200:])["nll"] < truth + 0.04


def codes():
    return nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), mlp(6, 1))


def images():
    return nn.Sequential(nn.Flatten(), mlp(2, 1))


@pytest.mark.parametrize(
    ("make", "x", "options", "widening"),
    [
        (lambda: mlp(3, 1), torch.ones(30, 3), {}, 100),
        (codes, torch.ones(30, 3).long(), {}, 100),
        (lambda: mlp(3, 1), torch.ones(30, 3), {"prior_std": 1.0}, 1),
        (lambda: mlp(3, 1), torch.ones(30, 3), {"params": ["2", "4"]}, 1),
        (mlp(3, 1), torch.ones(30, 3), {}, 1),
        (lambda: nn.Linear(3, 1), torch.ones(30, 3), {}, 1),
        (lambda: nn.Linear(3, 1), torch.arange(90.0).reshape(30, 3), {}, 100),
        (lambda: mlp(4, 1), torch.ones(30, 4), {}, 1),
        (images, torch.ones(30, 1, 2), {}, 1),
    ],
    ids=["numbers", "codes", "stated", "part", "trained", "lone", "twins", "few rows", "images"],
)
def test_what_starts_wide(make, x, options, widening):
    maker, law = Maker(make, None, 0), likelihood_of("gaussian")
    problem = assemble(maker, (x, torch.randn(30)), law, chains=2, batch_size=None, **options)
    start = Langevin(problem.target, 1000, 0).init(problem.weights)["weights"]
    ratios = start[VARIANCES][0] / problem.weights[VARIANCES][0]
    assert float(ratios.prod()) == pytest.approx(widening, rel=1e-4)


def test_a_linear_classifier_does_not_start_wide():
    maker, law = Maker(lambda: nn.Linear(3, 2), None, 0), likelihood_of("categorical")
    data = torch.arange(120.0).reshape(40, 3), torch.randint(2, (40,))
    assert not assemble(maker, data, law, chains=1, batch_size=None).target.prior.may_stall


def test_a_line_finds_a_small_difference_between_its_columns():
    x = torch.randn(200, 1) + 0.03 * torch.randn(200, 4)
    f = (x[:, 0] - x[:, 1]) / 0.04
    options = {"likelihood": "gaussian", "steps": 2000, "chains": 2, "progress": False}
    post = fit(lambda: nn.Linear(4, 1), (x, f + 0.1 * torch.randn(200)), **options)
    assert post.predict(x).report(f)["rmse"] < 0.05


@pytest.mark.parametrize("batch_size", [None, 20])
def test_the_wide_prior_is_held_for_a_fifth_of_the_warm_up(batch_size):
    maker, law = Maker(lambda: mlp(3, 1, 4), None, 0), likelihood_of("gaussian")
    data = torch.randn(40, 3), torch.randn(40)
    problem = assemble(maker, data, law, chains=1, batch_size=batch_size)
    method = Langevin(problem.target, 4800, 0)
    state = first = method.init(problem.weights)
    while state["weights"][VARIANCES].equal(first["weights"][VARIANCES]):
        state = method.advance(state)
    assert 0 < state["step"] - method.warm_up / 5 <= 3 * method.stride
