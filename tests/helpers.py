"""What several files of tests share: small models and data, and ways to start and stop runs."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import nbformat
import pytest
import torch
from conftest import ROOT
from torch import nn
from torch.utils.data import Dataset

from ngld_nb import fit
from ngld_nb.methods.langevin import Langevin
from ngld_nb.methods.underdamped import Underdamped

X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] + X[:, 1] > 0).long()
QUICK = {"chains": 2, "steps": 300, "samples": 10, "progress": False}


def mlp(inputs=4, outputs=2):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def quick(make_model, data, **options):
    return fit(make_model, data, **QUICK | options)


def accuracy(post, x=X, y=Y):
    return post.predict(x).report(y)["accuracy"]


class Custom(nn.Module):
    """Layers by name, and a function as the forward pass."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *arguments, **keywords):
        return self.function(self, *arguments, **keywords)


def two_inputs():
    return Custom(lambda m, left, right: m.a(left) + m.b(right), a=mlp(1), b=mlp(3))


class Rows(Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        return self.item(i)


def with_batch_norm():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))


def draw(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@contextmanager
def interrupted(stops, kind=Langevin):
    """Press Ctrl-C in the stride for which `stops(method, state)`, once it has done its work."""
    advance = kind.advance

    def stride(method, state):
        is_last = stops(method, state)
        after = advance(method, state)
        if is_last:
            raise KeyboardInterrupt
        return after

    with patch.object(kind, "advance", stride), pytest.raises(KeyboardInterrupt):
        yield


def at_step(step):
    return lambda method, state: state["step"] == step


def after_any_trial(method, state):
    """At step 300 of a run of 600."""
    return (state["step"], method.steps) == (300, 600)


def stopped(run, folder, step, kind=Underdamped):
    """Stop a `run` of 200 steps at `step`, but not its pilots."""
    with interrupted(lambda method, state: (state["step"], method.steps) == (step, 200), kind):
        run(folder)


def assert_resumes(run, folder, old_rule=None, stops=None):
    """A `run` that is stopped under `old_rule` ends, without that, as it would have with it."""
    with old_rule or nullcontext():
        whole = run()
        with interrupted(stops or at_step(300)):
            run(folder=folder)
    assert torch.equal(run(folder=folder), whole)
    if old_rule:
        assert not torch.equal(run(), whole), "The old rule changes nothing here."


def executed(notebook, **parameters):
    """A run notebook's names at its end. It runs in this process, and so under a test's patches."""
    cells = nbformat.read(ROOT / f"nbs/{notebook}.ipynb", 4).cells
    defaults, *others = (cell.source for cell in cells if cell.cell_type == "code")
    namespace = {}
    exec(defaults, namespace)
    assert parameters.keys() <= namespace.keys()
    namespace |= parameters
    for source in others:
        exec(source.replace("\necho_to_terminal()", ""), namespace)
    return namespace
