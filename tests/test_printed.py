"""The `printed` optimisers against the article's equations, written out with dense matrices."""

import math

import pytest
import torch
from torch import nn

from ngld_nb.optim.sampler import SeededOptimizer
from ngld_nb.studies.eksgld import make_optimizer

N, LR, NU = 20, 0.002, 0.001


def matrix(weight, bias):
    return torch.cat([weight, bias[:, None]], 1).detach().flatten()


@pytest.mark.parametrize("method", ["sgd", "sgld", "psgld", "asgld", "ksgld", "eksgld"])
def test_three_steps(method, monkeypatch):
    monkeypatch.setattr(SeededOptimizer, "_noise", lambda self, like: torch.full_like(like, 0.3))
    model = nn.Linear(3, 2).double()
    optimizer = make_optimizer(
        method, model, "printed", num_data=N, lr=LR, burn_in=1, refresh_every=2
    )
    eye, xi = torch.eye(8).double(), torch.full((8,), 0.3, dtype=torch.float64)
    V = mu = C = 0
    for t in (1, 2, 3):
        x, y = torch.randn(10, 3).double(), torch.randn(10, 2).double()
        optimizer.zero_grad()
        out = model(x)
        ((out - y).square().sum(1).mean() / 2).backward()
        a, delta = torch.cat([x, torch.ones(10, 1)], 1), (out - y).detach()
        per_example = (delta[:, :, None] * a[:, None]).flatten(1)
        theta, g = matrix(model.weight, model.bias), per_example.mean(0)
        eta = math.sqrt(LR) * xi * (t > 1)
        if t != 2:
            A, B = a.T @ a / 10, delta.T @ delta / 10
        V = 0.95 * V + 0.05 * g**2

        if method == "asgld":
            g = g + 5e-4 * theta
            previous, mu = mu, 0.9 * mu + 0.1 * g
            C = 0.9 * C + 0.1 * (g - mu) * (g - previous)
            change = -LR * (g + 0.01 * (mu + C.sqrt() * xi))
        elif method == "eksgld":
            U = torch.kron(*(torch.linalg.eigh(m)[1].contiguous() for m in (B, A)))
            P = U @ (1 / ((per_example @ U).square().mean(0) + NU)).diag() @ U.T
            change = -LR * P @ g - P @ eta
        else:
            F = {"psgld": (1 / (5e-5 + V.sqrt())).diag(), "ksgld": torch.kron(B, A) + NU * eye}
            change = F.get(method, eye).inverse() @ (LR / 2 * -N * g + eta * (method != "sgd"))

        optimizer.step()
        torch.testing.assert_close(
            matrix(model.weight, model.bias), theta + change, rtol=0, atol=1e-10
        )
