"""The `released` optimisers against trajectories of the authors' code."""

import copy
from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import REFERENCE
from torch import nn

from ngld_nb.studies.eksgld import make_optimizer

INPUTS = {k: torch.tensor(v) for k, v in np.load(REFERENCE / "optim_inputs.npz").items()}
NOISE = pd.read_csv(REFERENCE / "noise_std.csv")
CASES = [
    (path.stem.removeprefix("optim_"), key.removesuffix("/loss"))
    for path in sorted(REFERENCE.glob("optim_*.npz"))
    for key in np.load(path)
    if key.endswith("/loss")
]


def network():
    layers = OrderedDict(
        conv1=nn.Conv2d(2, 3, 3, padding=1),
        relu1=nn.ReLU(),
        pool=nn.MaxPool2d(2),
        conv2=nn.Conv2d(3, 4, 3, stride=2, padding=1, bias=False),
        bn=nn.BatchNorm2d(4),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(16, 6),
        tanh=nn.Tanh(),
        fc2=nn.Linear(6, 4),
    )
    model = nn.Sequential(layers).double()
    start = {k.removeprefix("init/"): v for k, v in INPUTS.items() if k.startswith("init/")}
    model.load_state_dict(model.state_dict() | start)
    return model


def step(model, optimizer, t):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(INPUTS["x"][t]), INPUTS["y"][t].long())
    loss.backward()
    optimizer.step()
    return loss.item()


def given_draws(method, model, t):
    """Step t's reference noise, in the order and the shapes in which `method` asks for it."""
    if method not in ("ksgld", "eksgld"):
        return [INPUTS[f"xi/{name}"][t] for name, _ in model.named_parameters()]
    draws = []
    for name in ("conv1", "conv2", "fc1", "fc2"):
        xi = INPUTS[f"xi/{name}.weight"][t]
        taps = xi.reshape(*xi.shape[:2], -1).permute(2, 0, 1)
        xi = taps if method == "ksgld" else xi.flatten(1)
        if name != "conv2":
            bias = INPUTS[f"xi/{name}.bias"][t][:, None]
            xi = torch.cat([xi, bias.expand(*xi.shape[:-1], 1)], dim=-1)
        draws.append(xi)
    return draws


def test_every_reference_case_is_found():
    assert len(CASES) == 15


@pytest.mark.parametrize(("method", "case"), CASES)
def test_trajectory(method, case):
    expected, model, draws = np.load(REFERENCE / f"optim_{method}.npz"), network(), []
    optimizer = make_optimizer(
        method,
        model,
        num_data=192,
        burn_in=100 if case == "burnin" else 2,
        refresh_every=4,
        noise=(lambda like: draws.pop(0)) if case == "given_noise" else torch.zeros_like,
    )
    names = [key.split("/")[1] for key in expected if key.startswith(f"{case}/")]
    for t in range(6):
        draws[:] = given_draws(method, model, t)
        found = {"loss": step(model, optimizer, t)} | model.state_dict()
        for name in names:
            np.testing.assert_allclose(
                found[name], expected[f"{case}/{name}"][t], rtol=0, atol=1e-10, err_msg=name
            )


@pytest.mark.parametrize("method", NOISE.method.unique())
def test_noise_table(method):
    settings = {"burn_in": 2, "refresh_every": 4}
    model = network()
    optimizer = make_optimizer(method, model, num_data=192, noise=torch.zeros_like, **settings)
    for t in range(5):
        step(model, optimizer, t)
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    step(model, optimizer, 5)  # leaves step 6's gradients in place

    def sixth_steps(noise, draws):
        optimizer = make_optimizer(method, model, num_data=60_000, noise=noise, **settings)
        moves = []
        for _ in range(draws):
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
            optimizer.step()
            moves.append({n: p.detach() - weights[n] for n, p in model.named_parameters()})
        moves = {name: torch.stack([m[name].flatten() for m in moves]) for name in moves[0]}
        return moves | {"all": torch.cat(list(moves.values()), dim=1)}

    quiet, noisy = sixth_steps(torch.zeros_like, 1), sixth_steps(torch.randn_like, 2000)
    for row in NOISE[NOISE.method == method].itertuples():
        drift, noise = quiet[row.tensor], noisy[row.tensor] - quiet[row.tensor]
        tolerance = 0.03 if row.tensor == "all" else 0.1
        assert drift.numel() == row.numel
        assert drift.square().mean().sqrt() == pytest.approx(row.drift_rms, rel=1e-5, abs=0)
        assert noise.square().mean().sqrt() == pytest.approx(row.noise_std, rel=tolerance, abs=0)
