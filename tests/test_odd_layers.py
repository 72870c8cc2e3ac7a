"""Layers that a model differentiates, and weights that are not free real numbers."""

import warnings
from functools import partial

import pytest
import torch
from helpers import Custom, draw
from torch import nn
from torch.nn.utils.parametrizations import orthogonal

from ngld_nb import fit
from ngld_nb.target import assemble
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.priors import VARIANCES
from ngld_nb.target.starts import Maker

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SHORT = {"likelihood": "gaussian", "steps": 400, "chains": 2, "samples": 20, "progress": False}


def by_autograd(energy, x):
    with torch.enable_grad():
        return torch.autograd.grad(energy(x.requires_grad_()).sum(), x, create_graph=True)[0]


SLOPES = {
    "autograd": by_autograd,
    "func": lambda energy, x: torch.func.grad(lambda x: energy(x).sum())(x),
    "vmap": lambda energy, x: torch.vmap(torch.func.grad(lambda row: energy(row)[0]))(x),
}


class Force(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(2, 16), nn.Softplus(), nn.Linear(16, 1))
        self.slope = SLOPES[slope]

    def forward(self, x):
        return -self.slope(self.energy, x)


def springs(rows):
    x = 2 * torch.rand(rows, 2) - 1
    return x, -x + 0.1 * torch.randn(rows, 2)


@pytest.mark.parametrize(
    ("slope", "method"), [("autograd", "laplace"), ("func", "langevin"), ("vmap", "laplace")]
)
def test_a_force_from_an_energy_has_intervals_as_wide_as_its_noise(slope, method):
    post = fit(partial(Force, slope), springs(150), method=method, **SHORT)
    x, y = springs(300)
    scores = post.predict(x).report(y)
    assert scores["rmse"] < 0.13 and scores["coverage"] > 0.88
    assert scores["width"] < 1.5 * 2 * 1.96 * 0.1


def rotation(**options):
    return nn.Sequential(orthogonal(nn.Linear(2, 6), **options), nn.Linear(6, 2))


def test_reflections_are_warned_of_and_the_advice_works():
    with pytest.raises(UserWarning, match=r'original holds signs.*orthogonal_map="cayley"'):
        fit(rotation, springs(100), **SHORT)
    post = fit(partial(rotation, orthogonal_map="cayley"), springs(100), **SHORT)
    weight, (x, y) = post.model[0].weight, springs(300)
    torch.testing.assert_close(weight.T @ weight, torch.eye(2), rtol=0, atol=1e-4)
    assert post.predict(x).report(y)["rmse"] < 0.13


class Filter(nn.Module):
    def __init__(self, as_real):
        super().__init__()
        gains = torch.randn(2, dtype=torch.cfloat)
        self.gains = nn.Parameter(torch.view_as_real(gains) if as_real else gains)

    def forward(self, x):
        gains = self.gains if self.gains.is_complex() else torch.view_as_complex(self.gains)
        return torch.fft.irfft(gains * torch.fft.rfft(x))


def test_complex_weights_are_refused_and_the_advice_works():
    with pytest.raises(ValueError, match=r"gains is complex.*view_as_real"):
        fit(partial(Filter, False), springs(100), **SHORT)
    post = fit(partial(Filter, True), springs(100), **SHORT)
    x, y = springs(300)
    assert post.predict(x).report(y)["rmse"] < 0.13


def test_an_own_likelihood_of_angles_is_warned_of():
    def law(f):
        return torch.distributions.VonMises(f, 20.0)

    with warnings.catch_warnings(record=True, action="always") as heard:
        fit(lambda: nn.Linear(2, 2), springs(50), **SHORT | {"likelihood": law, "steps": 100})
    assert "do not know that angles wrap around" in str(heard[0].message)


def adapted(size):
    """A frozen layer, an adapter whose second matrix has that `size`, and a head."""
    parts = {"base": nn.Linear(32, 32).requires_grad_(False), "head": nn.Linear(32, 2)}
    parts |= {"down": nn.Linear(32, 4, bias=False), "up": nn.Linear(4, 32, bias=False)}
    nn.init.normal_(parts["up"].weight, std=size)
    return Custom(lambda m, x: m.head((m.base(x) + m.up(m.down(x))).tanh()), **parts)


@pytest.mark.parametrize(("size", "expected"), [(0.0, 0.005), (0.02, 0.005), (0.4, 0.5)])
def test_a_trained_adapter_gets_the_narrow_prior_of_a_new_one(size, expected):
    data = torch.randn(200, 32), torch.randint(2, (200,))
    maker, law = Maker(adapted(size), None, 0), likelihood_of("categorical")
    problem = assemble(maker, data, law, chains=1, batch_size=None)
    names = [group.names[0] for group in problem.target.prior.groups]
    found = problem.weights[VARIANCES][0, names.index("up.weight")]
    assert float(found) == pytest.approx(expected, rel=0.01)


def test_laplace_is_not_widened_by_what_batch_norm_hides():
    def make_model():
        first = nn.utils.parametrizations.weight_norm(nn.Linear(4, 16))
        return nn.Sequential(first, nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))

    x = draw(400, 4, seed=0)
    y = x[:, 0] + x[:, 1].sin() + 0.3 * draw(400, seed=1)
    options = {"likelihood": "gaussian", "method": "laplace", "steps": 600, "samples": 40}
    post = fit(make_model, (x, y), progress=False, **options)
    assert post.predict(x).report(y)["width"] < 1.5 * (2 * 1.96 * 0.3)
