"""Models of a few weights, whose form the scaling of the data must not change."""

import warnings
from unittest.mock import patch

import pytest
import torch
from helpers import Custom, assert_resumes
from torch import nn

from ngld_nb import fit
from ngld_nb.target import rescaling, valleys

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


@pytest.mark.parametrize("name", ["parabola", "wave", "decay", "line", "saturation"])
def test_the_default_scaling_keeps_a_formulas_meaning_or_is_warned_of(name, recwarn):
    t, y, f = observed(*CURVES[name])
    post = fit(builder(CURVES[name][0]), (t, y), **QUICK)
    messages = [str(each.message) for each in recwarn]
    if name == "parabola":  # it is linear in its weights, and so is no law
        assert any("cannot undo" in message for message in messages)
    else:
        assert post.predict(t).report(f)["rmse"] < 0.06 and not messages


FAR = {
    "decay": (lambda a, k, t: a * torch.exp(-k * t), 5000.0, 1.5),
    "saturation": (lambda a, k, t: a * t / (k + t), 200.0, 0.2),
    "a small rise": (lambda a, k, t: a * (1 - torch.exp(-k * t)), 0.002, 0.7),
    "a branch": (lambda a, k, t: a * t / (k + t) if k > 0 else a * k * t, 200.0, 0.2),
}


def far_data(name):
    curve, *truth = FAR[name]
    t = torch.linspace(0.05, 4, 60)[:, None]
    f = curve(*torch.tensor(truth), t)
    return t, f + 0.02 * f.std() * torch.randn_like(f)


@pytest.mark.parametrize(
    "options", [{"chains": 4}, {"chains": 4, "prior": 1e4}, {"method": "map", "prior": 1e4}]
)
@pytest.mark.parametrize("name", FAR)
def test_every_chain_finds_parameters_that_are_far_from_their_start(name, options):
    curve, *truth = FAR[name]
    options = QUICK | {"steps": 300, "standardise": False} | options
    post = fit(builder(curve), far_data(name), **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The chains have")  # the run is short
        warnings.filterwarnings("error", "fit rescaled")
        found = post.weights("w").mean(1)
    torch.testing.assert_close(found, torch.tensor(truth).expand_as(found), rtol=0.05, atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("sign", [1, -1])
def test_a_start_chooses_among_valleys_that_are_equally_good(sign):
    t, y, _ = observed(lambda a, s, t: a * torch.exp(-((t / s) ** 2)), 40.0, 2.0)
    model = builder(lambda a, s, t: a * torch.exp(-((t / s) ** 2)))()
    model.w.data[1] = sign
    assert (fit(model, (t, y), **QUICK | {"steps": 100}).weights("w")[..., 1] * sign > 1.9).all()


def test_a_formula_keeps_its_weights_if_it_makes_no_steps():
    model = builder(FAR["decay"][0])()
    with warnings.catch_warnings(action="ignore"):
        post = fit(model, far_data("decay"), **QUICK | {"method": "laplace", "steps": 0})
    assert post.model.w.equal(model.w)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("old_rule", ["no search", "no law"])
def test_a_law_that_began_under_an_older_rule_goes_on_so(old_rule, tmp_path):
    t, y, _ = observed(*CURVES["saturation"])

    def run(**options):
        return fit(builder(CURVES["saturation"][0]), (t, y), **QUICK | options).draws(t)

    rules = {
        "no search": patch.object(valleys, "is_searched", return_value=False),
        "no law": patch.object(rescaling, "as_law", return_value=None),
    }
    assert_resumes(run, tmp_path, rules[old_rule])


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

    assert_resumes(run, tmp_path, patch.object(rescaling, "formula_of", return_value=None))
