"""The general diffusion, against reference trajectories and on what its notebook leaves out."""

import math

import numpy as np
import pytest
import torch
from conftest import REFERENCE

from ngld_nb.langevin.sde import TABLE, Diffusion, euler_step, sghmc, sgld, sgnht, sgrld, simulate

GOLD = {name: torch.tensor(array) for name, array in np.load(REFERENCE / "samplers.npz").items()}
D = len(GOLD["w0"])


def batch_energy(step):
    """An energy whose gradient is g_B for the reference network and that step's minibatch."""
    rows, widths = GOLD["batches"][step], GOLD["widths"].tolist()

    def energy(w):
        a, rest = GOLD["X"][rows], w
        for layer, (n, m) in enumerate(zip(widths, widths[1:], strict=False)):
            matrix, bias, rest = rest[: m * n], rest[m * n : m * n + m], rest[m * n + m :]
            a = (a.relu() if layer else a) @ matrix.view(m, n).T + bias
        loss = ((GOLD["Y"][rows] - a[:, 0]) ** 2).mean() / (2 * GOLD["sigma"] ** 2)
        return len(GOLD["Y"]) * loss + w @ w / 2

    return energy


def agrees(value, name, step):
    atol = 1e-10 * GOLD[name].abs().max().item()
    torch.testing.assert_close(value, GOLD[name][step], rtol=0, atol=atol)


def quadratic(w):
    return w @ w / 2


def test_sgld_trajectory():
    w = GOLD["w0"][None]
    for step, xi in enumerate(GOLD["noise"]):
        w = euler_step(sgld(batch_energy(step)), w, GOLD["eps"], xi[None])
        agrees(w[0], "sgld_w", step)


def test_sghmc_trajectory():
    h, z = math.sqrt(GOLD["eps"]), torch.cat([GOLD["w0"], GOLD["r0"]])[None]
    for step, xi in enumerate(GOLD["noise"]):
        z = euler_step(sghmc(batch_energy(step), GOLD["alpha"] / h), z, h, xi.repeat(1, 2))
        agrees(z[0, :D], "sghmc_w", step)
        agrees(h * z[0, D:], "sghmc_v", step)


def test_sgnht_trajectory():
    h, z = GOLD["h"], torch.cat([GOLD["w0"], GOLD["r0"], GOLD["A"][None]])
    for step, xi in enumerate(GOLD["noise"]):
        sde, eta = sgnht(batch_energy(step), GOLD["A"]), z[-1]
        z = euler_step(sde, z[None], h, torch.cat([xi, xi, xi[:1]])[None])[0]
        z[-1] = eta + h * sde.velocity(z)[-1]  # the reference's thermostat reads the new momentum
        agrees(z[:D], "sgnht_w", step)
        agrees(z[D:-1], "sgnht_r", step)
        agrees(z[-1], "sgnht_eta", step)


def test_a_dense_singular_diffusion_gets_noise_of_covariance_2hd():
    B = torch.randn(4, 2, dtype=torch.float64)
    sde = Diffusion(quadratic, lambda z: B @ B.T, lambda z: torch.zeros_like(z).diag())
    moves = euler_step(sde, B.new_zeros(4, 4), 0.1, torch.eye(4).double())
    torch.testing.assert_close(moves.T @ moves, 0.2 * B @ B.T)


def test_a_seed_fixes_the_chains():
    first, again, other = (
        simulate(sgld(quadratic), torch.zeros(3, 2), 0.1, 2, s) for s in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_the_table():
    assert [row["sampler"] for row in TABLE] == ["SGLD", "SGRLD", "SGHMC", "SGRHMC", "SGNHT"]
    assert all(list(row) == ["sampler", "state", "H", "D", "Q"] for row in TABLE)


@pytest.mark.parametrize(
    ("sde", "shape", "h", "message"),
    [
        (sgld(quadratic), (3,), 0.1, r"\(chains, k\)"),
        (sgld(quadratic), (1, 3), -0.1, "h must be"),
        (sgld(quadratic), (1, 3), 1e10, "lower h"),
        (sgrld(quadratic, lambda w: -w), (1, 3), 0.1, "positive semidefinite"),
        (sghmc(quadratic, 1), (1, 3), 0.1, r"state must be \(w, r\)"),
        (sgnht(quadratic, 1), (1, 4), 0.1, r"state must be \(w, r, η\)"),
    ],
)
def test_refusals(sde, shape, h, message):
    with pytest.raises(ValueError, match=message):
        simulate(sde, torch.ones(shape), h, steps=10)
