"""Rows that share their observations: windows of a series, and copies."""

from unittest.mock import patch

import pytest
import torch
from helpers import Custom, assert_resumes, mlp, quick
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import fit
from ngld_nb.target.batches import Batch
from ngld_nb.target.overlap import temperature_for

pytestmark = pytest.mark.filterwarnings("ignore:This posterior predicts no better")

SERIES = torch.randn(6000, generator=torch.Generator().manual_seed(0))
for t in range(1, len(SERIES)):
    SERIES[t] += 0.9 * SERIES[t - 1]
X, Y = SERIES.unfold(0, 16, 1).split(8, 1)
TRAIN = X[:200], Y[:200]
BRIEF = {"likelihood": "gaussian", "steps": 100, "chains": 1}


def forecaster():
    return mlp(8, 8)


def test_a_flexible_forecaster_covers_only_when_tempered():
    x, y = SERIES.unfold(0, 48, 1).split([40, 8], 1)

    def make():
        return nn.Sequential(nn.Linear(40, 48), nn.ReLU(), nn.Linear(48, 8))

    def coverage(**options):
        options |= {"likelihood": "gaussian", "steps": 3000, "samples": 10, "progress": False}
        post = fit(make, (x[:400], y[:400]), **options)
        return post.predict(x[500::8]).report(y[500::8])["coverage"]

    assert coverage(temperature=1) < 0.85 < 0.9 < coverage() < 0.98


def test_the_form_of_the_data_does_not_matter():
    expected = quick(forecaster, TRAIN, **BRIEF).temperature
    assert 4 < expected < 7  # 5.1, for the true errors
    loader = DataLoader(TensorDataset(*TRAIN), 32, shuffle=True)
    assert quick(forecaster, loader, **BRIEF).temperature == expected

    def by_name():
        return Custom(lambda m, past: m.net(past[..., 0])[..., None], net=forecaster())

    data = {"past": TRAIN[0][..., None]}, TRAIN[1][..., None]
    assert quick(by_name, data, **BRIEF).temperature == expected


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (TRAIN, {"temperature": 1}),
        (TRAIN, {"prior": 0.3}),
        (TRAIN, {"method": "map"}),
        (TRAIN, {"method": "ensemble"}),
        ((X[::8], Y[::8]), {}),
    ],
)
def test_what_is_left_at_1(data, options):
    assert quick(forecaster, data, **BRIEF | options).run["temperature"] == 1


def test_a_line_is_left_at_1():
    assert quick(lambda: nn.Linear(8, 8), TRAIN, **BRIEF).temperature == 1


def test_gaps_and_a_steady_channel_change_little():
    y = torch.stack([TRAIN[1].where(TRAIN[1] * 100 % 10 > 0.5, torch.nan), 0 * TRAIN[1]], 1)
    with pytest.warns(UserWarning):
        post = quick(lambda: mlp(8, 16), (TRAIN[0], y), **BRIEF)
    assert post.temperature > 2


def test_more_inputs_than_rows_do_not_hide_the_noise():
    windows = SERIES.reshape(6, -1).T.unfold(0, 108, 1)[:300]
    x, y = windows[..., :100].flatten(1), windows[..., 100:].mT.flatten(1)
    assert 3 < temperature_for(8, [Batch(x, y)]) < 7


def test_a_stated_temperature_does_not_resume_a_tempered_run(tmp_path):
    chosen = quick(forecaster, TRAIN, folder=tmp_path, **BRIEF).temperature
    for stated in (1, chosen):
        with pytest.raises(ValueError, match="chose the temperature"):
            quick(forecaster, TRAIN, folder=tmp_path, temperature=stated, **BRIEF)


def test_a_tempered_run_resumes(tmp_path):
    def run(**options):
        post = quick(forecaster, TRAIN, likelihood="gaussian", steps=600, **options)
        return post.draws(X[:5])

    assert_resumes(run, tmp_path / "new")
    untempered = patch("ngld_nb.posterior.planning.temperature_for", return_value=1.0)
    assert_resumes(run, tmp_path / "old", untempered)


def test_a_hot_chain_heats_only_the_likelihood_under_a_learnt_prior():
    def spread(temperature):
        post = quick(forecaster, (X[::40], Y[::40]), **BRIEF, temperature=temperature)
        return temperature * post.run["prior_std"]["0.weight"] ** 2

    assert spread(16) < 3 * spread(1)


def test_copied_rows_get_a_warning():
    with pytest.warns(UserWarning, match="exact copies"):
        quick(lambda: mlp(8, 1), (X[:100].repeat(2, 1), Y[:100, 0].repeat(2)), **BRIEF)
