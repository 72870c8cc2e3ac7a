"""A table in raw units reaches the first layer at about unit size, whoever scales it."""

from unittest.mock import patch

import pytest
import torch
from helpers import Custom, X, assert_resumes, mlp, quick
from torch import nn

from ngld_nb.target import preparation, rescaling

STD = torch.tensor([1e4, 10, 0.005, 1])
MEAN = 5 * STD
TABLE = MEAN + STD * X
NOISE = 3 * torch.randn(200, generator=torch.Generator().manual_seed(1))
PRICE = 500 + 10 * X.sum(1) + NOISE
LOW, HIGH = TABLE.amin(0), TABLE.amax(0)


def before(function):
    return lambda: Custom(lambda m, x: m.f(function(x)), f=mlp(4, 1))


def both_ends():
    return Custom(lambda m, x: 500 + 20 * m.f((x - MEAN) / STD), f=mlp(4, 1))


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 1))


def fitted(make, **options):
    return quick(make, (TABLE, PRICE), likelihood="gaussian", **{"steps": 600} | options)


def scaled(post):
    units = post._samples.header.units
    return units.x_std is not None and bool((units.x_std != 1).any()), units.y_std is not None


@pytest.mark.parametrize(
    ("make", "x_and_y"),
    [
        (before(lambda x: (x - MEAN) / STD), (False, True)),
        (before(lambda x: (x - LOW) / (HIGH - LOW)), (False, True)),
        (both_ends, (False, False)),
        (before(lambda x: x / 2), (True, True)),
        (lazy, (True, True)),
    ],
)
def test_it_finds_the_noise(make, x_and_y):
    post = fitted(make)
    assert scaled(post) == x_and_y
    assert post.predict(TABLE).report(PRICE)["rmse"] < 3.6


@pytest.mark.filterwarnings("ignore::UserWarning")  # the runs are short
@pytest.mark.parametrize(
    ("function", "standardised"),
    [(torch.log1p, False), (torch.tanh, True), (torch.sin, True), (nn.functional.normalize, True)],
)
def test_other_functions_of_the_table(function, standardised):
    assert scaled(fitted(before(function), steps=100)) == (standardised, True)


WAVES = 0.03 * torch.randn(4, 4, generator=torch.Generator().manual_seed(2))


def two_branches():
    layers = {"scaled": mlp(4, 1), "raw": mlp(4, 1)}
    return Custom(lambda m, x: m.scaled((x - MEAN) / STD) + m.raw(x), **layers)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the runs are short
@pytest.mark.parametrize("make", [before(lambda x: (x @ WAVES).sin()), two_branches])
def test_what_only_looks_like_a_scaler_is_standardised(make):
    assert scaled(fitted(make, steps=100)) == (True, True)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the run is short
def test_outputs_that_are_large_but_far_smaller_than_y_do_not_keep_its_units():
    def make():
        return Custom(lambda m, x: 5 + m.f((x - MEAN) / STD), f=mlp(4, 1))

    post = quick(make, (TABLE, 3000 * X[:, 0]), likelihood="gaussian", steps=100)
    assert scaled(post) == (False, True)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the old rules do badly
@pytest.mark.parametrize("make", [both_ends, lazy])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_resumed_run_keeps_its_scales(make, is_old, tmp_path):
    asleep = patch.object(preparation, "wake")
    old = asleep if make is lazy else patch.object(rescaling, "scales_itself", return_value=False)

    def run(**options):
        return fitted(make, steps=400, **options).draws(TABLE)

    assert_resumes(run, tmp_path, old if is_old else None)
