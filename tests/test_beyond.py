"""The study beyond the two documents: its report, and each work on a small stand-in."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from torch import nn

from ngld_nb.studies import beyond
from ngld_nb.studies.beyond import report, runner, tasks
from ngld_nb.studies.eksgld.sources import MissingData

FOLDER = ROOT / "papers/beyond"


def test_the_report_is_that_of_the_results():
    pages, table = report.pages_and_table(FOLDER)
    assert pages == {page: page.read_text("utf-8") for page in pages}
    assert all(block in "".join(pages.values()) for block in report.blocks_of(table).values())
    seeds = table.seeds.groupby("work").min().to_dict()
    assert seeds == {name: work.seeds for name, work in runner.WORKS.items()}


def test_a_verdict_follows_the_scores():
    _, table = report.pages_and_table(FOLDER)
    verdicts = {}
    for shift in (-1000, 1000):
        moved = table.copy()
        ours = moved.index.get_level_values("method") == "langevin"
        moved.loc[ours, ["nll", "ece", "seconds"]] += shift
        moved.loc[ours, "ood_auroc"] -= shift
        verdicts[shift] = set(report.goal_table(moved).Verdict)
    assert verdicts == {-1000: {"met"}, 1000: {"**missed**"}}


def test_a_seed_that_diverged_is_not_left_out_of_the_mean():
    rows = pd.DataFrame({"work": "cnn", "seed": [0, 1, 0, 1], "method": ["a", "a", "b", "b"]})
    table = beyond.summary(rows.assign(nll=[1.0, None, 2.0, 4.0]))
    assert np.isnan(table.nll.iloc[0]) and table.nll.iloc[1] == 3


def test_a_missing_seed_stops_the_report(tmp_path):
    shutil.copytree(FOLDER / "results", tmp_path / "results")
    shutil.rmtree(next(tmp_path.glob("results/beyond/lenet-seed1-*")))
    with pytest.raises(ValueError, match="lack some seeds of lenet"):
        report.pages_and_table(tmp_path)


def stand_in(*_):
    """Tiny images whose class is the brighter channel, however they are turned."""
    y = torch.arange(700) % 2
    x = torch.randn(700, 2, 4, 4) + torch.eye(2)[y][..., None, None]
    train, validation, test = zip(x.split([500, 100, 100]), y.split([500, 100, 100]), strict=True)
    unfamiliar = torch.randn(50, 2, 4, 4)
    return tasks.Task(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(32, 2)), train, validation, test, unfamiliar
    )


@pytest.mark.parametrize(
    ("work", "loader", "rows"),
    [
        ("cnn", "mnist", 7),
        ("head", "resnet_head", 6),
        ("lenet", "cifar", 2),
        ("cycles", "cifar", 6),
    ],
)
def test_every_entrant_learns_a_stand_in(work, loader, rows, monkeypatch, tmp_path):
    monkeypatch.setattr(tasks, loader, stand_in)
    record = runner.record_of({"work": work, "seed": 0, "steps": 100}, tmp_path)
    table = beyond.summary(runner.rows_of([record]))
    assert len(table) == rows and (table.accuracy > 0.9).all() and table.nll_diff.iloc[0] == 0


def test_medical_images_are_read_with_their_channels_first(tmp_path):
    (tmp_path / "medmnist").mkdir()
    images = np.zeros((6, 28, 28, 3), np.uint8)
    images[..., 2] = 255
    parts = {"images": images, "labels": np.arange(6, dtype=np.uint8)[:, None] % 5}
    arrays = {f"{s}_{key}": part for s in ("train", "val", "test") for key, part in parts.items()}
    np.savez(tmp_path / "medmnist/retinamnist.npz", **arrays)
    task = tasks.medical("retina", tmp_path)
    x, _ = task.test
    assert task.make_model()(x).shape == (6, 5) and x[:, 2].min() > 0 > x[:, :2].max()


def test_bad_requests(tmp_path):
    with pytest.raises(ValueError, match="Unknown work 'cnm'"):
        beyond.run("cnm", out=tmp_path)
    with pytest.raises(MissingData, match="cora.npz is missing"):
        tasks.cora(tmp_path)
    assert not list(tmp_path.iterdir())
