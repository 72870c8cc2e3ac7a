"""Few weights that trade off are sampled together, and a network's are not."""

import math
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import Custom, assert_resumes, at_step, draw, interrupted
from torch import nn

from ngld_nb import fit
from ngld_nb.methods import joint
from ngld_nb.methods.langevin import Langevin
from ngld_nb.metrics.convergence import mixing
from ngld_nb.posterior.storage import read, write

GROUP = torch.arange(60) % 5
X = 3 + draw(60, 1, seed=0)
Y = X + draw(5, 1, seed=1)[GROUP] + 0.1 * draw(60, 1, seed=2)
DESIGN = torch.cat([X, torch.ones(60, 1), torch.eye(5)[GROUP]], 1).double()
PRECISION = DESIGN.T @ DESIGN / 0.1**2 + torch.eye(7) / 2**2
MEAN = torch.linalg.solve(PRECISION, DESIGN.T @ Y.double() / 0.1**2)[:, 0]


def effects(padding=None):
    """The intercept can take over what the five groups share."""
    layers = {"line": nn.Linear(1, 1), "effect": nn.Embedding(5, 1, padding)}
    return Custom(lambda m, x, group: m.line(x) + m.effect(group), **layers)


def known_noise(f):
    return torch.distributions.Normal(f, 0.1)


def sampled(make_model=effects, **options):
    usual = {"likelihood": known_noise, "prior": 2.0, "steps": 1000, "progress": False}
    return fit(make_model, ((X, GROUP), Y), **usual | options)


def whitened(post):
    """N(0, I) under the exact posterior: `(chains, draws, 7)`."""
    names = "line.weight", "line.bias", "effect.weight"
    w = torch.cat([post.weights(name).flatten(2) for name in names], 2)
    return (w - MEAN) @ torch.linalg.cholesky(PRECISION)


def is_exact(z):
    """Whether at least 200 effective draws have the right moments, to four standard errors."""
    for values, expected, spread in [(z, 0, 1), (z**2, 1, math.sqrt(2))]:
        ess = mixing(values.numpy())[1]
        errors = np.abs(values.mean((0, 1)).numpy() - expected)
        if ess.min() < 200 or (errors > 4 * spread / np.sqrt(ess)).any():
            return False
    return True


CALLS = {
    "all rows": {"chains": 8},
    "batches": {"chains": 16, "batch_size": 20, "steps": 2000},
    "hmc": {"chains": 16, "method": "hmc", "steps": 2000},
    "laplace": {"method": "laplace", "samples": 600},
    "laplace on batches": {"method": "laplace", "samples": 600, "batch_size": 16},
}


@pytest.mark.parametrize("name", CALLS)
def test_group_effects_have_their_exact_posterior(name):
    z = whitened(sampled(**CALLS[name]))
    assert is_exact(z - z.mean((0, 1)) if "laplace" in name else z)  # Adam only nears the mode


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["all rows", "laplace"])
def test_the_check_fails_layer_by_layer(name, monkeypatch):
    monkeypatch.setattr(joint, "MOST_WEIGHTS", 0)
    z = whitened(sampled(**CALLS[name]))
    assert not is_exact(z - z.mean((0, 1)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_map_reaches_the_end_of_the_ridge():
    assert whitened(sampled(method="map")).abs().max() < 0.05


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["langevin", "laplace"])
def test_a_padding_row_stays_zero(method):
    post = sampled(lambda: effects(padding=0), method=method, steps=300)
    w = post.weights("effect.weight")[..., 0]
    assert not w[..., 0].any() and w[..., 1:].std((0, 1)).min() > 0.01


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_network_of_bare_parameters_keeps_its_temperature():
    def make_model():
        shapes = {"W": (1, 16), "b": (16,), "V": (16, 1)}
        layers = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
        return Custom(lambda m, x: torch.tanh(x @ m.W + m.b) @ m.V, **layers)

    x = torch.linspace(-2, 2, 60)[:, None]
    data = x, (3 * x).sin() + 0.1 * draw(60, 1, seed=0)
    post = fit(make_model, data, likelihood="gaussian", prior=1.5, steps=4000, progress=False)
    assert 0.75 < np.mean([sample["heat"] for sample in post._samples]) < 1.2


@pytest.mark.parametrize("steps", [4000, 4500])
def test_a_lone_layer_does_not_come_back_to_where_it_was(steps):
    """Its orbit takes 22 steps, and these runs keep a sample every 20 and every 22."""
    x = draw(200, 10, seed=0)
    data = x, x.sum(1, keepdim=True) + draw(200, 1, seed=1)
    post = fit(lambda: nn.Linear(10, 1), data, likelihood="gaussian", steps=steps, progress=False)
    assert np.median(mixing(post.draws(x[:20])[..., 0].numpy())[1]) > 400


def test_a_direction_that_is_wider_than_the_metric_says_is_not_slowed():
    """Each of 120 players meets only its neighbours, so distant ones drift apart."""
    first = torch.arange(1000) % 120
    second = (first + 1 + torch.arange(1000) % 7) % 120
    skill = draw(120, 1, seed=0)
    data = (first, second), skill[first] - skill[second] + 0.1 * draw(1000, 1, seed=1)

    def make_model():
        return Custom(lambda m, a, b: m.skill(a) - m.skill(b), skill=nn.Embedding(120, 1))

    options = {"prior": 2.0, "batch_size": 1000, "steps": 2000, "progress": False}
    post = fit(make_model, data, likelihood=known_noise, **options)
    opposite = torch.arange(60), torch.arange(60, 120)
    assert np.median(mixing(post.draws(opposite)[..., 0].numpy())[1]) > 120


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_counts_that_start_far_too_low_are_reached():
    """The first steps overshoot for some chains, and halving them gains the others less."""
    torch.manual_seed(0)
    x = torch.linspace(0, 10, 80)[:, None]
    data = x, torch.poisson((1 + 0.4 * x).exp())

    def make_model():
        a, b = nn.Parameter(torch.zeros(1)), nn.Parameter(-torch.ones(1))
        return Custom(lambda m, x: m.a + m.b * x, a=a, b=b)

    options = {"prior": 10.0, "standardise": False, "steps": 2000, "seed": 3, "progress": False}
    slope = fit(make_model, data, likelihood="poisson", **options).weights("b")
    assert (slope - 0.4).abs().max() < 0.05


def short(**options):
    return sampled(steps=800, chains=2, samples=20, **options).draws((X, GROUP))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("step", [50, 150])
def test_a_stopped_run_ends_with_the_same_bits(step, tmp_path):
    assert_resumes(short, tmp_path, stops=at_step(step))


@pytest.mark.parametrize("step", [50, 150])
def test_a_run_that_was_stopped_without_a_joint_basis_goes_on(step, tmp_path):
    options = {"chains": 8, "folder": tmp_path}
    with patch.object(joint, "MOST_WEIGHTS", 0), interrupted(at_step(step), Langevin):
        sampled(**options)
    state = read(tmp_path / "state.pt", "state")["state"]
    del state["own"]["tuning"]["joint"]
    write(tmp_path / "state.pt", state=state)
    assert is_exact(whitened(sampled(**options)))
