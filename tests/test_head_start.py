"""Who is trained with Adam before sampling, and what comes of it."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from helpers import assert_resumes, at_step, draw, mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from ngld_nb import fit
from ngld_nb.optim import Diverged
from ngld_nb.posterior.head_start import HeadStart

pytestmark = pytest.mark.filterwarnings("ignore:This posterior predicts no better")
X = draw(600, 4, seed=0)
Y = X[:, 0] + 0.05 * draw(600, seed=1)
OWN_COLLATE = DataLoader(
    TensorDataset(X, Y), 50, shuffle=True, collate_fn=lambda rows: default_collate(rows)
)
NO_HEAD_START = patch("ngld_nb.posterior.head_start.needs_head_start", return_value=False)


def run(make_model=lambda: mlp(outputs=1), data=(X, Y), **options):
    batches = {} if isinstance(data, DataLoader) else {"batch_size": 50}
    usual = {"likelihood": "gaussian", "steps": 200, "chains": 1, "samples": 5, "progress": False}
    return fit(make_model, data, **usual | batches | options).draws(X[:5])


CASES = {
    "batches": ({}, 540),
    "validation": ({"validation": (X[:40], Y[:40])}, 600),
    "own collate, validation": ({"data": OWN_COLLATE, "validation": (X[:40], Y[:40])}, 600),
    "own collate": ({"data": OWN_COLLATE}, None),
    "all the rows": ({"batch_size": 600}, None),
    "few rows": ({"data": (X[:400], Y[:400])}, None),
    "a line": ({"make_model": lambda: nn.Linear(4, 1)}, None),
    "trained": ({"make_model": mlp(outputs=1)}, None),
    "a prior": ({"prior": 1.0}, None),
    "cold": ({"temperature": 0.5}, None),
    "own noise": ({"make_model": mlp, "likelihood": "robust"}, None),
}


@pytest.mark.parametrize(("options", "rows"), CASES.values(), ids=CASES)
def test_the_rows_that_adam_trains_on(options, rows):
    with patch("ngld_nb.posterior.head_start.HeadStart", wraps=HeadStart) as made:
        run(**options)
    assert (made.call_args.args[0].data.rows if made.called else None) == rows


class OneSize(nn.Sequential):
    def forward(self, x):
        return super().forward(x + torch.zeros(50, 4) if 50 > len(x) > 40 else x)


def one_size():
    return OneSize(*mlp(outputs=1))


def wide():
    return nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 1))


DROPPED = {
    "Adam diverges": ({}, patch.object(HeadStart, "advance", side_effect=Diverged("No."))),
    "a batch size fails": ({"make_model": one_size}, nullcontext()),
    "noisy targets": ({"make_model": wide, "data": (X, Y + draw(600, seed=2))}, nullcontext()),
    "large inputs": ({}, patch("ngld_nb.posterior.head_start.MOST_BYTES", X.nbytes - 1)),
}


@pytest.mark.parametrize(("options", "context"), DROPPED.values(), ids=DROPPED)
def test_the_sampler_goes_on_alone(options, context):
    with context:
        found = run(**options)
    with NO_HEAD_START:
        assert torch.equal(found, run(**options))


@pytest.mark.parametrize("old_rule", [None, NO_HEAD_START])
def test_a_stopped_run_resumes(tmp_path, old_rule):
    assert_resumes(run, tmp_path, old_rule, at_step(100))
