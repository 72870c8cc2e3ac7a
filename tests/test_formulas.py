"""Models of a few weights, whose form the scaling of the data must not change."""

import warnings
from unittest.mock import patch

import pytest
import torch
from helpers import Custom, after_any_trial, assert_resumes
from torch import nn

from ngld_nb import compare, fit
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


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["parabola", "wave", "line", "logarithm"])
def test_the_default_scaling_keeps_a_laws_meaning(name):
    t, y, f = observed(*CURVES[name])
    assert fit(builder(CURVES[name][0]), (t, y), **QUICK).predict(t).report(f)["rmse"] < 0.06


def test_a_law_of_the_year_gets_that_standardised_and_its_zero_kept():
    t, y, f = observed(lambda a, m, t: a * (t - m) ** 2, 0.5, 1.0)
    post = fit(builder(lambda a, m, t: a * (t - m) ** 2), (1e6 + t.double(), y), **QUICK)
    assert post.predict(1e6 + t.double()).report(f)["rmse"] < 0.06


def test_the_search_tries_the_same_candidates_for_any_number_of_chains():
    data, tried = observed(*CURVES["decay"])[:2], []
    for chains in 1, 3:
        with patch.object(valleys, "descend", wraps=valleys.descend) as descend:
            options = {"steps": 100, "standardise": False, "chains": chains}
            fit(builder(CURVES["decay"][0]), data, **QUICK | options)
        tried.append(descend.call_args.args[1][chains:])
    assert len(tried[0]) == valleys.CANDIDATES and tried[0].equal(tried[1])


@pytest.mark.parametrize("power", [1, 2])
def test_a_larger_formula_that_the_scaling_changes_is_warned_of(power, recwarn):
    def make():
        return Custom(lambda m, x: x**power @ m.w[1:] + m.w[0], w=nn.Parameter(torch.randn(21)))

    x = 1 + torch.rand(100, 20)
    fit(make, (x, x.sum(1)), **QUICK | {"steps": 100})
    assert any("cannot undo" in str(each.message) for each in recwarn) == (power == 2)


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
@pytest.mark.parametrize(("start", "valley"), [(2.5, 3.0), (-0.5, -1.0)])
def test_a_start_chooses_among_valleys_that_are_about_as_good(start, valley):
    """The two fit equally, and the prior favours the second by 4 nats."""

    def bell(a, s, t):
        return a * torch.exp(-((t / (s - 1)) ** 2))

    t, y, _ = observed(bell, 2.0, 3.0)
    model = builder(bell)()
    model.w.data[1] = start
    post = fit(model, (t, y), **QUICK | {"steps": 100, "prior": 1})
    assert post.weights("w")[..., 1].mean() == pytest.approx(valley, abs=0.2)


@pytest.mark.parametrize("standardise", [True, False])
def test_swag_is_not_widened_by_a_large_offset(standardise):
    def make():
        scalars = {name: nn.Parameter(0.5 + torch.rand(())) for name in "akc"}
        return Custom(lambda m, t: m.a * torch.exp(-m.k * t) + m.c, **scalars)

    t, y, _ = observed(lambda t: 293 + 5 * torch.exp(-t))
    post = fit(make, (t, y), **QUICK | {"method": "swag", "standardise": standardise})
    assert post.predict(t).std.mean() < 0.2


def test_a_comparison_goes_on_without_dropout():
    t, y, _ = observed(*CURVES["line"])
    options = {"likelihood": "gaussian", "steps": 100, "progress": False}
    with pytest.warns(UserWarning, match="dropout: .* needs a weight matrix"):
        table = compare(
            builder(CURVES["line"][0]), (t, y), test=(t, y), methods=["dropout", "map"], **options
        )
    assert table.rmse.isna().tolist() == [True, False]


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
        "no law": patch.object(rescaling, "is_law", return_value=False),
    }
    assert_resumes(run, tmp_path, rules[old_rule], after_any_trial)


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
