"""Many sparse columns on few rows share a floor under their scales."""

from unittest.mock import patch

import pytest
import torch
from helpers import assert_resumes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import fit
from ngld_nb.estimators import BayesianMLPClassifier

pytestmark = pytest.mark.filterwarnings("ignore:This posterior predicts no better")

generator = torch.Generator().manual_seed(0)
ALL_Y = torch.arange(4).repeat(400)
CENTRES = (torch.rand(4, 150, generator=generator) < 0.1) * 1.8 - 1.8
ALL_X = (CENTRES[ALL_Y] + torch.randn(1600, 150, generator=generator)).relu()
X, Y, TEST = ALL_X[:32], ALL_Y[:32], (ALL_X[1000:], ALL_Y[1000:])


def quick(x=X, y=Y, steps=600, **options):
    usual = {"steps": steps, "chains": 2, "samples": 40, "progress": False}
    data = options.pop("data", (x, y))
    return fit(lambda: nn.Linear(x.shape[1], 4), data, **usual | options)


def scales(post):
    return post._samples.header.units.x_std


def own_scales(x):
    return x.double().std(0, correction=0).where(x.any(0), 1.0)


def without_floor():
    return patch("ngld_nb.target.rescaling.column_scales", lambda _, __, std, ___: std)


@pytest.mark.parametrize("method", ["langevin", "ensemble"])
def test_a_column_that_was_hardly_on_does_not_drown_the_others(method):
    found = quick(method=method).predict(TEST[0]).report(TEST[1])
    with without_floor():
        before = quick(method=method).predict(TEST[0]).report(TEST[1])
    assert found["nll"] < 0.75 * before["nll"] and found["accuracy"] > before["accuracy"] + 0.05


def test_the_units_of_the_whole_table_do_not_matter_even_for_a_column_of_zeros():
    assert not X.any(0).all()
    loader = DataLoader(TensorDataset(255 * X, Y), 8, shuffle=True)
    torch.testing.assert_close(
        scales(quick(data=loader, steps=100)), 255 * scales(quick(steps=100)), rtol=1e-5, atol=0
    )


def test_dense_columns_and_a_few_flags_keep_their_own_scales():
    others = torch.stack([1e-3 * torch.randn(32), (torch.arange(32) < 5).float()], 1)
    found = scales(quick(torch.cat([1e4 * X, others], 1), steps=100))
    torch.testing.assert_close(found[-2:], own_scales(others))
    assert found[:-2].min() > 1e3


@pytest.mark.parametrize(("rows", "columns"), [(1500, 150), (32, 99)], ids=["long", "narrow"])
def test_other_tables_are_standardised_as_usual(rows, columns):
    x = ALL_X[:rows, :columns]
    torch.testing.assert_close(scales(quick(x, ALL_Y[:rows], steps=100)), own_scales(x))


def test_an_estimators_ranks_stay_in_the_units_that_they_were_made_in():
    model = BayesianMLPClassifier(4, steps=100, chains=1, random_state=0).fit(X.numpy(), Y)
    torch.testing.assert_close(scales(model.posterior_), own_scales(X))


@pytest.mark.parametrize("began", [without_floor(), None], ids=["without", "with"])
def test_a_resumed_run_keeps_the_scales_that_it_began_with(began, tmp_path):
    assert_resumes(lambda **options: quick(**options).draws(X), tmp_path, began)
