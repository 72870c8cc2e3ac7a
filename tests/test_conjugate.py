"""Every sampler against a posterior that is known. Each output of a layer is one chain."""

import math

import pytest
import torch
from torch import nn

from ngld_nb.optim import EKSGLD, KSGLD, PSGLD, SGHMC, SGLD, SGNHT, Cyclical

CHAINS = 4000
LIMIT = 5 * math.sqrt(2 / CHAINS)  # five standard errors of a variance
KRONECKER = dict(lr=0.03, max_width=2, freeze_after=20, likelihood="gaussian", damping=0.5)
SAMPLERS = {
    "sgld": (SGLD, {"lr": 0.02}),
    "psgld": (PSGLD, {"lr": 0.02, "damping": 0.5, "freeze_after": 20}),
    "ksgld": (KSGLD, KRONECKER),
    "eksgld": (EKSGLD, KRONECKER),
    "eksgld with momentum": (EKSGLD, KRONECKER | {"momentum": 0.7}),
    "sghmc": (SGHMC, {"lr": 0.005}),
    "sgnht": (SGNHT, {"lr": 0.005}),
}


def whitened(name, num_data, temperature, steps=500, period=None):
    """The chains' last states, which should be standard normal, and the sampler."""
    prior_std, (kind, options) = 2 / math.sqrt(num_data), SAMPLERS[name]
    x = torch.linspace(-0.8, 1.8, 10)[:, None]  # stands for num_data / 10 copies of itself
    y = 2 * x + torch.randn(10, 1)
    design = torch.cat([x, torch.ones_like(x)], 1)
    precision = num_data * design.T @ design / 10 + torch.eye(2) / prior_std**2
    mean = torch.linalg.solve(precision, num_data * design.T @ y / 10)[:, 0]
    root = torch.linalg.cholesky(precision / temperature)

    model = nn.Linear(1, CHAINS)
    model.weight.data[:], model.bias.data[:] = mean + torch.tensor([3.0, -3.0]) @ root.inverse()
    sampler = kind(
        model, num_data=num_data, temperature=temperature, prior_std=prior_std, **options
    )
    schedule = period and Cyclical(sampler, period, explore=0.1)
    for _ in range(steps):
        sampler.zero_grad()
        ((model(x) - y).square().sum(1).mean() / 2).backward()
        sampler.step()
        if schedule:
            schedule.step()
    return (torch.stack([model.weight[:, 0], model.bias], 1).detach() - mean) @ root, sampler


def is_standard(z):
    return (
        z.mean(0).abs().max() < 5 / CHAINS**0.5 and (z.T.cov() - torch.eye(2)).abs().max() < LIMIT
    )


@pytest.mark.parametrize("temperature", [1.0, 0.25])
@pytest.mark.parametrize("num_data", [50, 5000])
@pytest.mark.parametrize("name", SAMPLERS)
def test_mean_and_covariance(name, num_data, temperature):
    z, sampler = whitened(name, num_data, temperature)
    assert is_standard(z)
    assert not is_standard(z * 1.25**0.5)  # the same chains, 25% too hot
    assert sampler.kinetic_temperature() == pytest.approx(temperature, rel=LIMIT)


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_end_of_a_cycle_is_a_posterior_sample(name):
    assert is_standard(whitened(name, 50, 1.0, steps=900, period=900)[0])


@pytest.mark.parametrize("kind", [KSGLD, EKSGLD])
def test_the_noise_is_the_root_of_a_preconditioner_that_is_dense_on_both_sides(kind):
    model = nn.Linear(2, 2).double()
    options = dict(prior_std=math.inf, freeze_after=1, damping=0.01)
    sampler = kind(model, 0.5, num_data=1, **options)
    x, delta = torch.randn(2, 50, 2).double() @ torch.tensor([[1.0, 0.8], [0.0, 0.3]]).double()
    (model(x) * delta).sum(1).mean().backward()
    states = []
    for _ in range(3001):  # after the first step there is no gradient: only noise
        sampler.step()
        model.zero_grad(set_to_none=False)
        states.append(torch.column_stack([model.weight, model.bias]).detach().flatten())
    fields = sampler.state_dict()["blocks"][0]["fields"]
    U = torch.kron(fields["left"].contiguous(), fields["right"].contiguous())
    z = torch.stack(states).diff(dim=0) @ U * (fields["curvature"].flatten() + 0.01).sqrt()
    assert (z.T.cov() - torch.eye(6)).abs().max() < 5 * math.sqrt(2 / 3000)


@pytest.mark.parametrize("kind", [KSGLD, EKSGLD])
@pytest.mark.parametrize("rows", [10, 50, 100])
def test_noise_correction_follows_each_batch(kind, rows):
    """The statistics come from full batches. One later step then has the variance 2hTP/N."""
    model, N, h = nn.Linear(1, CHAINS, bias=False), 100, 0.2
    nn.init.zeros_(model.weight)
    options = dict(max_width=1, damping=1e-6, prior_std=math.inf, noise_correction=True)
    sampler = kind(model, 0.0, num_data=N, **options)
    y = torch.tensor([1.0, -1.0]).repeat(N // 2)[torch.rand(N, CHAINS).argsort(0)]  # so S = P = 1
    for n, lr in [(N, 0.0), (rows, h)]:
        sampler.param_groups[0]["lr"] = lr
        sampler.zero_grad()
        ((model(torch.ones(n, 1)) - y[:n]).square().sum(1).mean() / 2).backward()
        sampler.step()
    assert model.weight.var().item() == pytest.approx(2 * h / N, rel=LIMIT)
