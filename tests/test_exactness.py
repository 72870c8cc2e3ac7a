"""`fit` itself recovers posteriors that quadrature gives, and the check notices a wrong one.

Each problem has one weight w, and a prior that matters as much as its 24 rows do.
"""

import math
from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit, softmax
from torch import nn

from ngld_nb import fit
from ngld_nb.methods.langevin import Langevin
from ngld_nb.metrics.convergence import mixing
from ngld_nb.target.priors import VARIANCES, Prior

pytestmark = pytest.mark.filterwarnings("ignore:This posterior predicts no better")

rng = np.random.default_rng(0)
X = rng.normal(size=24)
NUMBERS = 0.8 * X + rng.normal(size=24)
LABELS = (rng.random(24) < expit(1.5 * X)).astype(int)
COUNTS = rng.poisson(np.exp(0.7 * X))
SPREAD = rng.poisson(np.exp(1.5 * X) * rng.gamma(0.3, 8, 24))


def gumbel(f):
    return torch.distributions.Gumbel(f, 1.5)


def spread_counts(f, s):
    return stats.nbinom.logpmf(SPREAD, s**-2, 1 / (1 + np.exp(f) * s**2))


# For each likelihood: the output as a multiple of wx, y, the prior's sd, and SciPy's log-density.
PROBLEMS = {
    "categorical": ([0, 1], LABELS, 0.6, lambda f, s: stats.bernoulli.logpmf(LABELS, expit(f))),
    "bernoulli": ([1], LABELS, 0.6, lambda f, s: stats.bernoulli.logpmf(LABELS, expit(f))),
    "gaussian": ([1], NUMBERS, 0.3, lambda f, s: stats.norm.logpdf(NUMBERS, f, s)),
    "student": ([1], NUMBERS, 0.3, lambda f, s: stats.t.logpdf(NUMBERS, 4, f, s)),
    "heteroscedastic": (
        [1, 0.3],
        NUMBERS,
        0.3,
        lambda f, s: stats.norm.logpdf(NUMBERS, f, np.exp(0.3 * f)),
    ),
    "poisson": ([1], COUNTS, 0.25, lambda f, s: stats.poisson.logpmf(COUNTS, np.exp(f))),
    "negative_binomial": ([1], SPREAD, 0.25, spread_counts),
    "own": ([1], NUMBERS, 0.3, lambda f, s: stats.gumbel_r.logpdf(NUMBERS, f, 1.5)),
}
NOISY = "gaussian", "student", "negative_binomial"


class Slope(nn.Module):
    def __init__(self, multiples):
        super().__init__()
        self.line = nn.Linear(1, 1, bias=False)
        self.register_buffer("multiples", torch.tensor(multiples, dtype=torch.float32))

    def forward(self, x):
        return self.line(x) * self.multiples


@cache
def exact(name, temperature=1.0):
    """The grid of w and of log s, and the posterior's mass on it."""
    _, y, sd, log_density = PROBLEMS[name]
    w = np.linspace(-2, 4, 601)[:, None]
    rho = np.linspace(-2, 2, 201)[None] if name in NOISY else np.zeros((1, 1))
    log_p = log_density(w[..., None] * X, np.exp(rho)[..., None]).sum(2) + stats.norm.logpdf(
        w, 0, sd
    )
    if name in NOISY:  # a Gamma prior on the precision, and the Jacobian of log s
        precision = np.exp(-2 * rho)
        rate = 0.002 * (1 if name == "negative_binomial" else y.var())
        log_p += stats.gamma.logpdf(precision, 1, scale=1 / rate) + np.log(precision)
    return w, rho, softmax(log_p / temperature)


def sampled(name, **options):
    multiples, y, sd, _ = PROBLEMS[name]
    defaults = {"chains": 32, "steps": 2000, "prior": sd, "standardise": False, "progress": False}
    likelihood = gumbel if name == "own" else name
    return fit(lambda: Slope(multiples), (X, y), likelihood=likelihood, **defaults | options)


def errors(draws, grid, mass):
    """Of the mean and the variance of `draws` `(chains, draws)`, in standard errors."""
    mean = (mass * grid).sum()
    found = []
    for power in (1, 2):
        values, truth = (draws - mean) ** power, (grid - mean) ** power
        expected = (mass * truth).sum()
        spread = math.sqrt((mass * (truth - expected) ** 2).sum())
        ess = min(mixing(values[..., None])[1].item(), values.size)
        found.append(abs(values.mean() - expected) / spread * math.sqrt(ess))
    return found


def worst_error(post, name, temperature=1.0):
    w, rho, mass = exact(name, temperature)
    multiples = PROBLEMS[name][0]
    draws = post.draws([1.0])[:, :, 0, multiples.index(1)].double().numpy()
    found = errors(draws, w, mass)
    if name in NOISY:
        std = post.predict([1.0]).noise_std / (2**0.5 if name == "student" else 1)
        if name == "negative_binomial":
            mean = post.predict([1.0]).samples
            std = (std.square() - mean).sqrt() / mean
        found += errors(std.log().reshape(draws.shape).double().numpy(), rho, mass)
    return max(found)


@pytest.mark.parametrize("batch_size", [24, 6])
@pytest.mark.parametrize("name", PROBLEMS)
def test_langevin_recovers_the_posterior(name, batch_size):
    chains = 32 if batch_size == 24 else 128  # batches mix slowly, and 0.06 must be 4 errors
    post = sampled(name, batch_size=batch_size, chains=chains)
    assert worst_error(post, name) < 4
    assert post.diagnose([1.0]).temperature == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    ("name", "batch_size"), [(name, 24) for name in PROBLEMS] + [("student", 12)]
)
def test_hmc_recovers_the_posterior(name, batch_size):
    assert worst_error(sampled(name, method="hmc", batch_size=batch_size), name) < 4


@pytest.mark.parametrize("method", ["langevin", "hmc"])
def test_the_temperature_divides_the_prior_too(method):
    post = sampled("gaussian", method=method, temperature=0.3)
    assert worst_error(post, "gaussian", temperature=0.3) < 4 and post.temperature == 0.3


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_check_fails_a_fifth_too_hot(name):
    assert worst_error(sampled(name, temperature=1.2), name) > 4


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_check_fails_without_the_prior(name, monkeypatch):
    gradient = Prior.gradient

    def flat(prior, weights):
        return gradient(prior, weights | {VARIANCES: weights[VARIANCES] * math.inf})

    monkeypatch.setattr(Prior, "gradient", flat)
    assert worst_error(sampled(name, chains=4, steps=600), name) > 4


@pytest.mark.parametrize("batch_size", [24, 6])
@pytest.mark.parametrize("name", PROBLEMS)
def test_map_finds_the_mode(name, batch_size):
    w, _, mass = exact(name)
    mode = w[np.unravel_index(mass.argmax(), mass.shape)[0], 0]
    post = sampled(name, method="map", chains=None, steps=600, batch_size=batch_size)
    found = post.draws([1.0])[0, 0, 0, PROBLEMS[name][0].index(1)]
    assert found == pytest.approx(mode, abs=0.015) and len(post) == 1  # the grid's step is 0.01
    assert post.kind == "ensemble" and math.isnan(post.diagnose([1.0]).rhat)


@pytest.mark.parametrize("batch_size", [60, 15])
def test_a_correlated_posterior_by_conjugacy(batch_size):
    """Six weights and two biases, whose inputs differ in scale and nearly coincide."""
    x = (torch.randn(60, 1) + 0.1 * torch.randn(60, 3)) * torch.tensor([1.0, 10.0, 0.1]) + 1
    y = x @ torch.randn(3, 2) + 0.5 * torch.randn(60, 2)
    design = nn.functional.pad(x, (0, 1), value=1).double()
    precision = design.T @ design / 0.25 + torch.eye(4) / 4
    mean = torch.linalg.solve(precision, design.T @ y.double() / 0.25)
    post = fit(
        lambda: nn.Linear(3, 2),
        (x, y),
        likelihood=lambda f: torch.distributions.Normal(f, 0.5),
        **{"prior": 2.0, "chains": 16, "steps": 2000, "batch_size": batch_size},
        **{"standardise": False, "progress": False},
    )
    f = post.draws(torch.eye(4)[:, :3]).double()  # each weight plus the bias, and the bias
    w = torch.cat([f[:, :, :3] - f[:, :, 3:], f[:, :, 3:]], 2)
    white = (torch.linalg.cholesky(precision).T @ (w - mean)).flatten(2).numpy()
    grid = np.linspace(-8, 8, 801)
    for direction in np.moveaxis(white, 2, 0):
        assert max(errors(direction, grid, softmax(-(grid**2) / 2))) < 4


def test_nothing_adapts_after_the_warm_up(monkeypatch):
    advance, seen = Langevin.advance, []

    def watched(method, state):
        state = advance(method, state)
        kernel = state["own"]["kernel"]
        rotations = [block[side] for block in kernel["blocks"][:2] for side in ("left", "right")]
        parts = [kernel["steps"], torch.tensor(kernel["friction"]), *rotations]
        parts.append(state["weights"][VARIANCES])
        seen.append((state["step"], torch.cat([part.flatten() for part in parts])))
        return state

    monkeypatch.setattr(Langevin, "advance", watched)
    network = lambda: nn.Sequential(nn.Linear(1, 5), nn.Tanh(), nn.Linear(5, 1))  # noqa: E731
    fit(network, (X, NUMBERS), likelihood="gaussian", steps=400, batch_size=8, progress=False)
    kernels = dict(seen)
    assert not kernels[90].equal(kernels[100])
    assert all(kernel.equal(kernels[100]) for step, kernel in seen if step > 100)


@pytest.mark.parametrize("compiles", [True, False])
def test_the_microcanonical_chain_samples_a_curved_posterior(compiles):
    """Logistic regression on 24 rows, whose slope and intercept quadrature gives."""
    grid = np.linspace(-6, 8, 351)
    f = grid[:, None, None] * X + grid[None, :, None]
    prior = stats.norm.logpdf(grid, 0, 2)
    mass = softmax(stats.bernoulli.logpmf(LABELS, expit(f)).sum(2) + prior[:, None] + prior)
    own = lambda f: torch.distributions.Bernoulli(logits=f)  # noqa: E731

    def worst(temperature):
        post = fit(
            lambda: nn.Linear(1, 1),
            (X, LABELS),
            likelihood="bernoulli" if compiles else own,
            **{"prior": 2.0, "chains": 32, "steps": 2000, "temperature": temperature},
            **{"standardise": False, "progress": False},
        )
        at_0, at_1 = np.moveaxis(post.draws([0.0, 1.0])[..., 0].double().numpy(), 2, 0)
        return max(errors(at_1 - at_0, grid[:, None], mass) + errors(at_0, grid[None], mass))

    assert worst(1.0) < 4 < worst(1.2)
