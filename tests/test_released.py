"""The `released` optimisers against trajectories of the authors' code."""

import copy

import pandas as pd
import pytest
import torch
from conftest import REFERENCE

from ngld_nb.studies.eksgld import make_optimizer
from ngld_nb.studies.eksgld.recipes import TABLE_4
from ngld_nb.studies.eksgld.trajectories import cases, error, network, self_check, step

NOISE = pd.read_csv(REFERENCE / "noise_std.csv")


def test_every_reference_case_is_found():
    assert len(cases()) == 15


@pytest.mark.parametrize(("method", "case"), cases())
def test_trajectory(method, case):
    assert error(method, case) <= 1e-10


def test_the_self_check_notices_a_step_that_is_one_percent_off(monkeypatch):
    monkeypatch.setitem(TABLE_4["ksgld"], "lr", 1.01 * TABLE_4["ksgld"]["lr"])
    with pytest.raises(ValueError, match="On cpu, ksgld is .* off its reference"):
        self_check(torch.device("cpu"))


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
