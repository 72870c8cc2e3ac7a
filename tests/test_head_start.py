"""Who is trained with Adam before sampling, and what comes of it."""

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
X = draw(300, 4, seed=0)
Y = X[:, 0].sin() + 0.1 * draw(300, seed=1)
OWN_COLLATE = DataLoader(
    TensorDataset(X, Y), 50, shuffle=True, collate_fn=lambda rows: default_collate(rows)
)
NO_HEAD_START = patch("ngld_nb.posterior.head_start.needs_head_start", return_value=False)


def run(make_model=lambda: mlp(outputs=1), data=(X, Y), **options):
    batches = {} if isinstance(data, DataLoader) else {"batch_size": 50}
    usual = {"likelihood": "gaussian", "steps": 200, "chains": 1, "samples": 5, "progress": False}
    return fit(make_model, data, **usual | batches | options).draws(X[:5])


CASES = {
    "batches": ({}, 270),
    "validation": ({"validation": (X[:40], Y[:40])}, 300),
    "own collate, validation": ({"data": OWN_COLLATE, "validation": (X[:40], Y[:40])}, 300),
    "own collate": ({"data": OWN_COLLATE}, None),
    "all the rows": ({"batch_size": 300}, None),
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


def test_a_network_that_could_memorise_its_rows_keeps_its_noise():
    def make_model():
        return nn.Sequential(nn.Linear(20, 256), nn.ReLU(), nn.Linear(256, 1))

    x = draw(600, 20, seed=2)
    y = x[:, 0] + draw(600, seed=3)
    options = {"batch_size": 40, "steps": 600, "chains": 2, "samples": 20, "progress": False}
    post = fit(make_model, (x[:120], y[:120]), likelihood="gaussian", **options)
    assert post.predict(x[120:]).report(y[120:])["coverage"] > 0.9


def test_the_sampler_goes_on_alone_if_adam_diverges():
    with patch.object(HeadStart, "advance", side_effect=Diverged("No.")):
        found = run()
    with NO_HEAD_START:
        assert torch.equal(found, run())


@pytest.mark.parametrize("old_rule", [None, NO_HEAD_START])
def test_a_stopped_run_resumes(tmp_path, old_rule):
    assert_resumes(run, tmp_path, old_rule, at_step(100))
