"""The default batches and steps of a regression, by what its steps cost."""

from unittest.mock import patch

import pytest
import torch
from helpers import assert_resumes, at_step, draw
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import Batch, fit

pytestmark = pytest.mark.filterwarnings("ignore:This posterior predicts no better")
WINDOWS = draw(600, 3, 1, seed=0)
NEXT = WINDOWS[:, -1, 0] + 0.1 * draw(600, seed=1)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.GRU(1, 4, batch_first=True)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.memory(x)[0][:, -1])


class DownTheRows(Forecaster):
    def forward(self, x):
        return self.head(self.memory(x)[0])


class Ratings(nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = nn.Embedding(20_000, 8)

    def forward(self, pairs):
        return self.factors(pairs).prod(1).sum(1)


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 1))

    def forward(self, x):
        return x @ self.weight, x


def normalised():
    return nn.Sequential(nn.BatchNorm1d(1), *convolutional())


def convolutional():
    return nn.Sequential(nn.Conv1d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 62, 1))


def wide(width):
    return lambda: nn.Sequential(
        nn.Linear(4, width), nn.Mish(), nn.Linear(width, width), nn.Mish(), nn.Linear(width, 1)
    )


def plan_of(make_model, data, **options):
    """The rows of the largest batch, and the steps, of a run that is not made."""
    options = {"likelihood": "gaussian", "chains": 1, "progress": False} | options
    stopping = patch("ngld_nb.posterior.fitting.carry_out", side_effect=InterruptedError)
    with stopping as carry_out, pytest.raises(InterruptedError):
        fit(make_model, data, **options)
    problem, _, run, *_ = carry_out.call_args.args
    return problem.target.data.examples[0].rows, run["call"]["steps"]


def rows_of(*shape):
    return draw(*shape, seed=2), draw(shape[0], seed=3)


SHUFFLED = DataLoader(TensorDataset(WINDOWS, NEXT), 300, shuffle=True)
PAIRS = torch.arange(4000).reshape(2000, 2), draw(2000, seed=3)
PLANS = {
    "recurrent": (Forecaster, (WINDOWS, NEXT), {}, (200, 4000)),
    "a Dataset": (Forecaster, TensorDataset(WINDOWS, NEXT), {}, (200, 4000)),
    "many rows": (Forecaster, rows_of(32_000, 3, 1), {}, (1000, 4000)),
    "small batches": (Forecaster, rows_of(4800, 3, 1), {"batch_size": 60}, (60, 8000)),
    "a loader": (Forecaster, SHUFFLED, {}, (300, 4000)),
    "a Batch": (Forecaster, Batch(WINDOWS, NEXT), {}, (600, 4000)),
    "tied rows": (DownTheRows, (WINDOWS[:, 0], NEXT), {}, (600, 4000)),
    "stated": (Forecaster, (WINDOWS, NEXT), {"batch_size": 2048, "steps": 16_000}, (600, 16_000)),
    "Adam": (Forecaster, (WINDOWS, NEXT), {"method": "ensemble", "prior": 1}, (200, 16_000)),
    "hmc": (Forecaster, (WINDOWS, NEXT), {"method": "hmc"}, (600, 16_000)),
    "convolutional": (convolutional, rows_of(1024, 1, 64), {}, (256, 10_000)),
    "BatchNorm": (normalised, rows_of(1024, 1, 64), {}, (256, 10_000)),
    "a tuple": (TwoOutputs, rows_of(600, 4), {"forward": lambda m, x: m(x)[0]}, (600, 16_000)),
    "few signals": (convolutional, rows_of(280, 1, 64), {}, (280, 16_000)),
    "a large network": (wide(256), rows_of(1024, 4), {}, (256, 4000)),
    "a smaller one": (wide(128), rows_of(1024, 4), {}, (1024, 16_000)),
    "embeddings": (Ratings, PAIRS, {}, (2000, 16_000)),
}


@pytest.mark.parametrize(("make_model", "data", "options", "plan"), PLANS.values(), ids=PLANS)
def test_the_defaults_go_by_the_cost(make_model, data, options, plan):
    assert plan_of(make_model, data, **options) == plan


def test_a_warning_is_given_once():
    with pytest.warns(UserWarning, match="far larger than 1") as heard:
        plan_of(convolutional, (1000 * draw(1024, 1, 64, seed=0), draw(1024, seed=1)))
    assert len(heard) == 1


@pytest.mark.parametrize("began_uncut", [True, False])
def test_a_stopped_run_keeps_its_batches(tmp_path, began_uncut):
    def run(**options):
        options |= {"steps": 200, "chains": 1, "samples": 5, "progress": False}
        return fit(Forecaster, (WINDOWS, NEXT), likelihood="gaussian", **options).draws(WINDOWS[:5])

    uncut = patch("ngld_nb.posterior.fitting.is_costly", return_value=False)
    assert_resumes(run, tmp_path, uncut if began_uncut else None, at_step(100))
