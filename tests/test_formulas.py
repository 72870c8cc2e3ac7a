"""Models of a few weights, whose form the scaling of the data must not change."""

from unittest.mock import patch

import pytest
import torch
from helpers import Custom, assert_resumes
from torch import nn

from ngld_nb import fit
from ngld_nb.target import preparation

QUICK = {"likelihood": "gaussian", "steps": 600, "chains": 1, "samples": 20, "progress": False}
CURVES = {
    "line": (lambda a, b, t: a * t + b, 2.0, 5.0),
    "parabola": (lambda a, b, t: a * t**2 + b, 0.5, 1.0),
    "wave": (lambda a, b, t: a * torch.sin(b * t), 1.0, 0.9),
    "decay": (lambda a, b, t: a * torch.exp(-b * t), 5.0, 0.5),
    "logarithm": (lambda a, b, t: a * t.log() + b, 2.0, 10.0),
    "saturation": (lambda a, b, t: a * t / (b.exp() + t), 8.0, 0.0),
}


def builder(curve):
    return lambda: Custom(lambda m, t: curve(*m.w, t), w=nn.Parameter(0.8 + 0.1 * torch.rand(2)))


def observed(curve, *truth):
    t = 0.1 + 4 * torch.rand(60, 1)
    f = curve(*torch.tensor(truth), t)
    return t, f + 0.1 * torch.randn_like(f), f


@pytest.mark.parametrize("name", CURVES)
def test_the_right_formula_finds_the_truth(name):
    t, y, f = observed(*CURVES[name])
    post = fit(builder(CURVES[name][0]), (t, y), standardise=False, **QUICK)
    assert post.predict(t).report(f)["rmse"] < 0.06


@pytest.mark.parametrize("name", ["parabola", "wave", "decay", "line"])
def test_the_default_scaling_is_warned_of_if_it_changes_the_formula(name, recwarn):
    curve, *truth = CURVES[name]
    fit(builder(curve), observed(curve, *truth)[:2], **QUICK | {"steps": 100})
    assert any("cannot undo" in str(each.message) for each in recwarn) == (name != "line")


def test_a_layer_without_a_bias_is_right_under_the_default_scaling():
    x = 0.5 + torch.randn(300, 1)
    post = fit(lambda: nn.Linear(1, 1, bias=False), (x, 3 * x + torch.randn_like(x)), **QUICK)
    assert post.predict(x).report(3 * x)["rmse"] < 0.2


def test_a_line_through_the_origin_stays_one():
    t, y, _ = observed(lambda a, t: a * t, 3.0)
    post = fit(lambda: nn.Linear(1, 1, bias=False), (t, y), standardise=False, **QUICK)
    assert post.predict([0.0, 2.0]).mean.flatten().tolist() == pytest.approx([0, 6], abs=0.05)


@pytest.mark.parametrize("standardise", [True, False])
def test_a_layer_without_a_bias_still_gets_the_intercept_that_it_needs(standardise):
    x = torch.randn(200, 3)
    x -= x.mean(0)
    f = 150 + x.sum(1)
    data = x, f + 0.1 * torch.randn(200)
    post = fit(lambda: nn.Linear(3, 1, bias=False), data, standardise=standardise, **QUICK)
    assert post.predict(x).report(f)["rmse"] < 0.05


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_that_began_by_scaling_a_formula_goes_on_so(tmp_path):
    t, y, _ = observed(lambda a, t: a * t, 3.0)

    def run(**options):
        options |= QUICK | {"standardise": False}
        return fit(lambda: nn.Linear(1, 1, bias=False), (t, y), **options).draws(t)

    assert_resumes(run, tmp_path, patch.object(preparation, "formula_of", return_value=None))
