"""The benchmark's runs, store and report, at a tiny scale."""

import copy
import io

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT, one_core

from ngld_nb import metrics
from ngld_nb.runs.machine import repeatable
from ngld_nb.runs.settings import Settings
from ngld_nb.runs.store import Store
from ngld_nb.studies.bnn import run, run_figure, runner, sweep, sweeps, write_report
from ngld_nb.studies.bnn.blocks import Block, Fit
from ngld_nb.studies.bnn.cells import view
from ngld_nb.studies.bnn.config import METHODS, configure, expand
from ngld_nb.studies.bnn.curves import curves_figure
from ngld_nb.studies.bnn.inference import score
from ngld_nb.studies.bnn.maps import functions_figure
from ngld_nb.studies.bnn.problems import training_set

SHORT = {"iterations": 100, "samples": 10, "map_epochs": 100}
PRESET = """
[tiny.all]
study = BNN
steps = 4 7
cycle = 10
dropout = 0.1
iterations = 20
samples = 4
map_epochs = 300
leapfrog_steps = 20
datasets = 2
[tiny.frozen]
study = bnn
problem = af1, af4
method = sgld, sghmc
minibatches = frozen
steps = 3 4
iterations = 20
map_epochs = 300
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bnn")
    (folder / "settings.ini").write_text(PRESET)
    with one_core():
        sweep("tiny", settings=folder / "settings.ini")
    return Store(folder / "results")


def test_a_sweep_of_all_14_methods_and_its_report(store):
    records, faults = store.scan()
    cells = view(records).cells.set_index("run")
    assert not faults and list(cells.method.unique()) == list(METHODS) and len(METHODS) == 14
    assert (cells.datasets == np.where(cells.method == "hmc", 1, 2)).all()
    assert cells.ksd.isna().equals(cells.method == "dropout")
    assert cells.mmd_weights.isna().equals(cells.method == "dropout")

    # The stored discrepancies are those of the stored samples.
    hmc, sgld = (cells.index[cells.method == method][0] for method in ("hmc", "sgld"))
    reference, ours = (np.load(store.root / name / "samples.npz") for name in (hmc, sgld))
    for space in ("weights", "functions"):
        direct = metrics.mmd(ours[space], reference[space])
        assert cells.loc[sgld, f"mmd_{space}"] == pytest.approx(direct, rel=1e-4)
    w, comparison = torch.tensor(reference["weights"]), view(records).comparison
    direct = metrics.ksd(w, -training_set("af1", 0).target().gradient(w), comparison["lengthscale"])
    assert cells.ksd[hmc] == pytest.approx(direct, rel=1e-3)

    report = write_report(store.root, note="<i>")
    assert sorted(report.figures) == list(range(1, 13)) and "&lt;i&gt;" in report.overview.markup
    assert len(list(store.root.glob("bnn/figures/*-frozen.png"))) == 10
    table = pd.read_csv(store.root / "bnn/tables/table2.csv")
    table = table.query("target == 'latent'").set_index(["minibatches", "method"])
    best = cells.q2[cells.method == "sgld"].max()
    assert table.best_q2["fresh", "SGLD"] == pytest.approx(best, rel=1e-5)
    assert table.best_q2["frozen", "SGLD"] != table.best_q2["fresh", "SGLD"]
    assert table.best_q2["frozen", "SWAG"] == table.best_q2["fresh", "SWAG"]
    assert table.status["frozen", "pSGLD"] == "not run"


@pytest.mark.parametrize("target", ["latent", "observed"])
def test_the_stored_bits_are_the_coverage_of_the_stored_intervals(target, tmp_path):
    result = run("af3", "swag", datasets=1, out=tmp_path, **SHORT)
    low, mean, high = np.load(result.folder / "samples.npz")[target]
    truth, prefix = training_set("af3", 0).truth[target], "observed_" * (target == "observed")
    (row,) = pd.read_csv(tmp_path / "summary.csv").to_dict("records")
    assert row[f"{prefix}mcp"] == pytest.approx(metrics.coverage([low], [high], truth).mcp)
    assert row[f"{prefix}q2"] == pytest.approx(metrics.q2(mean, truth))


def test_an_interrupted_run_is_extended_and_workers_change_nothing(tmp_path, monkeypatch, capsys):
    add = runner._add

    def add_one_then_stop(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "_add", add_one_then_stop)
        run(datasets=3, out=tmp_path, **SHORT)
    record = run(datasets=3, out=tmp_path, **SHORT).record
    assert "1 of 3 fits (a configuration" in capsys.readouterr().out
    with repeatable(threads=1):
        alone = [score(Block((Fit(configure(**SHORT), i),)))[0][0] for i in range(3)]
    assert record["sets"] == {str(i): entry for i, entry in enumerate(alone)}

    fewer = run(datasets=2, out=tmp_path, **SHORT)
    assert fewer.record["metrics"]["datasets"] == 2
    assert pd.read_csv(tmp_path / "summary.csv").datasets.tolist() == [3]
    assert sorted(p.name for p in fewer.folder.glob("[!.]*")) == ["result.json", "samples.npz"]


def test_damaged_samples_cost_only_the_first_set(tmp_path, capsys):
    _, good = (run(datasets=n, out=tmp_path, **SHORT) for n in (1, 2))
    (good.folder / "samples.npz").write_bytes(b"")
    run(datasets=1, out=tmp_path, **SHORT)
    assert "samples.npz is damaged" in capsys.readouterr().out
    assert Store(tmp_path).load(good.folder.name)["sets"] == good.record["sets"]


def test_divergence_is_recorded_and_drawn(tmp_path):
    stuck = {"method": "hmc", "step_size": 1000, "iterations": 4, "leapfrog_steps": 3}
    results = [run(datasets=1, out=tmp_path, **p) for p in (stuck, SHORT | {"step_size": 1})]
    assert [result.record["status"] for result in results] == ["diverged"] * 2
    assert "diverged" in run_figure(results[1]).axes[0].get_title()
    for expected in ("diverged", "not compared"):
        fig = curves_figure(9, view(Store(tmp_path).scan()[0]))
        fig.savefig(io.BytesIO(), dpi=20)
        assert fig.axes[0].texts[0].get_text() == expected
        run(datasets=1, out=tmp_path, **SHORT)


def test_the_best_run_of_a_cell_is_shown_and_keeps_its_mmd(store):
    records = store.scan()[0]
    before = view(records).cells.query("method == 'sgld'").iloc[0]
    longer, wider = (copy.deepcopy(records[before.run]) for _ in range(2))
    longer["config"]["iterations"] *= 2
    wider["sets"]["2"] = wider["sets"]["1"]
    cells = view(records | {"longer": longer, "wider": wider}).cells
    after = cells.query("method == 'sgld'").iloc[0]
    assert (after.run, after.mmd_weights) == ("longer", before.mmd_weights)


def test_a_blown_up_cell_does_not_flatten_the_others(store):
    blown = view(store.scan()[0])
    blown.cells.loc[1, "q2"] = -1e14
    assert curves_figure(3, blown).axes[0].get_ylim()[1] < 1e5
    stored = blown.comparison["functions"]
    matrix, i = np.array(stored["mmd"]), stored["runs"].index(blown.cells.run[1])
    matrix[i] = matrix[:, i] = 1e8 * (np.arange(len(matrix)) != i)
    stored["mmd"] = matrix.tolist()
    ax = functions_figure(blown).axes[0]
    assert ax.texts[0].get_text() == "off the map: 1" and np.ptp(ax.get_xlim()) < 1e3


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"problem": "af5"}, "Choose from: af1, af2, af3, af4"),
        ({"method": "nuts"}, "Choose from: hmc, sgld, sgld-cv"),
        ({"step": 1e-6}, "Unknown parameter 'step'"),
        ({"step_size": "1,5"}, "step_size must be"),
        ({"method": "la-kfac", "step_size": 1e-6}, "la-kfac has no step_size"),
        ({"method": "dropout", "dropout": 1}, "dropout must be"),
        ({"minibatches": "stale"}, "Choose from: fresh, frozen"),
        ({"datasets": 0}, "datasets must be"),
        ({"iterations": 100, "samples": 51}, "samples must be at most 50"),
        ({"device": "cuda:99"}, "CUDA devices"),
    ],
    ids=str,
)
def test_bad_parameters_fail_before_anything_is_written(bad, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run(out=tmp_path, **bad)
    assert not list(tmp_path.iterdir())


def test_a_grid_key_that_no_method_has_is_refused():
    with pytest.raises(ValueError, match="None of the methods sgld has cycle"):
        expand({"method": "sgld", "cycle": "10"})


def test_the_presets():
    quick, paper = (sweeps.plan(Settings.read(), preset) for preset in ("quick", "paper"))
    assert {config.method for config in quick} == set(METHODS)
    assert sum(paper.values()) == (201 + 130) * (1000 + 3) + 4
    assert not any(config.cuts() for config in paper)


def test_format_1_still_opens():
    store = Store(ROOT / "tests/formats/v1-bnn")
    records, faults = store.scan()
    assert not faults and all(store.load(name) for name in records)
    assert sorted({r["study"] for r in records.values()}) == ["bnn", "bnn-comparison", "ksd"]
    (cell,) = view(records).cells.itertuples()
    assert cell.mcp == records[cell.run]["metrics"]["mcp"] and cell.ksd > 0
    assert np.load(store.root / cell.run / "samples.npz")["weights"].shape == (2, 10_401)
