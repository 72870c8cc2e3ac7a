"""Data that looks wrong is pointed out, and data that only looks odd is not."""

import warnings

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits, make_friedman1
from torch import nn

from ngld_nb import fit
from ngld_nb.estimators import BayesianMLPRegressor

BRIEF = {"steps": 100, "chains": 1, "progress": False}


def said(make, data, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(make, data, **BRIEF | options)
    return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize(("rows", "value"), [(9, -999), (3, 120), (1, 1e4)])
def test_stray_targets(rows, value):
    x, y = make_friedman1(300, noise=1.0, random_state=0)
    y[:rows] = value
    words = f"such as {value:.3g}, lie far"
    assert words in said(lambda: nn.Linear(10, 1), (x, y), likelihood="gaussian")
    assert words not in said(lambda: nn.Linear(10, 1), (x, y), likelihood="student")


def test_a_code_among_the_inputs():
    x, y = make_friedman1(300, noise=1.0, random_state=0)
    x[:3, 4] = -999
    words = said(lambda: nn.Linear(10, 1), (x, y), likelihood="gaussian")
    assert "Column 4 of x has the value -999" in words


@pytest.mark.parametrize("load", [load_digits, load_breast_cancer])
def test_sparse_or_skewed_columns_are_no_codes(load):
    x, y = load(return_X_y=True)
    assert "far from" not in said(lambda: nn.Linear(x.shape[1], 10), (x, y))


def test_the_regressor_warns_of_stray_targets_too():
    x, y = make_friedman1(300, noise=1.0, random_state=2)
    y[:9] = -999
    with pytest.warns(UserWarning, match="such as -999, lie far"):
        BayesianMLPRegressor(steps=100, random_state=0).fit(x, y)


@pytest.mark.filterwarnings("ignore:This posterior predicts no better")
def test_targets_that_are_nearly_all_zero():
    generator = np.random.default_rng(0)
    y = generator.gamma(2, 500, 200) * (np.arange(200) < 30)
    with pytest.warns(UserWarning, match="85% of the targets are 0"):
        BayesianMLPRegressor(steps=100).fit(generator.normal(size=(200, 2)), y)


@pytest.mark.parametrize("shifted", [False, True])
def test_a_language_model_whose_labels_are_its_inputs(shifted):
    tokens = torch.randint(7, (40, 5))
    labels = tokens.masked_fill(torch.rand(40, 5) < 0.2, -100)
    if shifted:
        labels = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    words = said(lambda: nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)), (tokens, labels))
    assert ("learns to copy" in words) != shifted


@pytest.mark.parametrize("value", [0.0, 0.1])
def test_a_target_that_never_varies_is_warned_of(value):
    x = torch.randn(300, 2)
    y = torch.cat([x, torch.full([300, 1], value)], 1)
    options = {"likelihood": "gaussian", "method": "ensemble", "chains": 1, "progress": False}
    with pytest.warns(UserWarning, match="1 of the 3 targets in a row never vary"):
        fit(lambda: nn.Linear(2, 3), (x, y), steps=100, batch_size=70, **options)
