"""The study of tables: its input, protocols, records, report and timings. No speed is asserted."""

import shutil
from functools import partial

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from helpers import executed
from sklearn.model_selection import train_test_split
from test_chains_speed import needs_bench

from ngld_nb.files import read_record
from ngld_nb.runs import executors
from ngld_nb.runs.store import Store
from ngld_nb.studies import uci
from ngld_nb.studies.pages import filled
from ngld_nb.studies.uci import nuts, report, runner, scoring, speed, tables
from ngld_nb.studies.uci.data import bundled_table
from ngld_nb.studies.uci.protocols import PROTOCOLS, number_scores, tenth
from ngld_nb.target import assemble
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.priors import NOISE, VARIANCES
from ngld_nb.target.starts import Maker

PAPER = ROOT / "papers/uci"


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setattr(executors, "cpu_count", lambda: 1)


def line(rows=100):
    """y is far from 0 and 1 in mean and scale, and its noise is 3."""
    x, other, noise = np.random.default_rng(0).standard_normal((3, rows))
    return pd.DataFrame({"x": x, "other": 50 * other, "y": 500 + 30 * x + 3 * noise})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;y\n" + "1,5;2\n" * 30, "'1,5' in line 2, column 'a'.*decimal point"),
        ("a y\n" + "1 2\n" * 30, "commas, semicolons or tabs"),
        ("Beams, 2024\na,b,y\n" + "1,2,3\n" * 30, "title above the names"),
        ("Beams, 2024\na,y\n" + "1,2\n" * 30, "only one line of names"),
        ("a,y\n" + "1,2,3\n" * 30, "Column 3 of .* has no name"),
        ("Beams\n" + "1,2\n" * 30, "line of column names"),
        ("1,2\n" * 30, "line of column names"),
        (",a,y\n" + "0,1,2\n" * 30, "Column 1 of .* has no name"),
        ("a,y\n" + "1,2\n" * 30 + "1,\n", "missing or infinite value in line 32, column 'y'"),
        ("a,y\n" + "low,2\n" * 30, "Encode any text"),
        ("a,y\n1,2\n", "at least 20"),
        ("", "not a CSV table"),
    ],
)
def test_a_doubtful_table_is_refused(text, message, tmp_path):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        uci.run(tmp_path, out=tmp_path / "store")
    assert not (tmp_path / "store").exists()


AS_SAVED = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "trailing separator": lambda text: text.replace("\n", ",\n"),
    "trailing separator after numbers": lambda text: text.replace("\n", ",\n").replace("y,", "y"),
    "title": lambda text: "Beams; second series\n\n" + text,
    "padded title": lambda text: ("Beams,,\n,,\n" + text + ",,\n").replace(",", ";"),
}


@pytest.mark.parametrize("change", AS_SAVED.values(), ids=AS_SAVED)
def test_a_table_as_people_save_it(change, tmp_path):
    path = tmp_path / "table.csv"
    text = "load (kN),wet,y\n" + "".join(f"{i / 7},{i % 2 == 0},{-i}\n" for i in range(30))
    path.write_text(text)
    clean = pd.read_csv(path).astype(float)
    path.write_text(change(text))
    pd.testing.assert_frame_equal(uci.read_table(path), clean, check_exact=True)


def test_a_split_is_fitted_again_only_if_its_table_changed(tmp_path):
    def seconds(last):
        pd.DataFrame({"x": range(30), "y": [*range(29), last]}).to_csv(
            tmp_path / "t.csv", index=False
        )
        return uci.run(tmp_path, splits=1, steps=100, chains=1, out=tmp_path).seconds[0]

    assert seconds(29) == seconds(29.0) != seconds(30)


def test_the_published_protocol_is_followed():
    table = line()
    train, test = train_test_split(table, test_size=0.2, random_state=0)
    split = PROTOCOLS["80/20"].split(table, 0)
    expected = (test - train.mean()) / train.std(ddof=0)
    np.testing.assert_allclose(np.column_stack([split.x_test, split.y_test]), expected)


def test_classes_are_stratified():
    wine = bundled_table("wine")
    splits = [PROTOCOLS["classes"].split(wine, seed) for seed in range(5)]
    assert {tuple(np.bincount(split.y_test)) for split in splits} == {(12, 14, 10)}
    assert len({split.x_test.tobytes() for split in splits}) == 5


def test_scores_by_hand():
    y, mean, std = np.array([[0.0, 3.0], [0.0, 1.0], [1.0, 2.0]])
    scores = number_scores(y, mean, std, np.array([-1.0, -5.0]), np.array([[-1, 1], [-2, 2]]))
    gaussian = np.log(2 * np.pi) / 2 + (0.5 + np.log(2)) / 2
    expected = {"rmse": 2**0.5, "nll": 3, "gaussian_nll": gaussian, "coverage": 0.5, "width": 3}
    assert scores == pytest.approx(expected)


@pytest.mark.parametrize("model", PROTOCOLS["90/10"].models)
def test_every_regressor_is_scored_in_the_tables_units(model):
    config = {"protocol": "90/10", "model": model, "split": 0, "steps": 400, "chains": 2}
    metrics = uci.score_split(line(600), config)["metrics"]
    assert 2 < metrics["rmse"] < 6 and metrics["coverage"] > 0.8
    assert 2 < metrics["nll"] < 3.5 and 2 < metrics["gaussian_nll"] < 3.5  # the truth has 2.52
    assert ("usable" in metrics) == (model in scoring.NETWORKS)


def test_classifiers_are_stored_and_summarised(tmp_path):
    runs = uci.run(None, "wine", 1, 200, 2, tmp_path, protocol="classes")
    assert runs.model.tolist() == ["estimator", "logistic", "boosting"]
    assert (runs.accuracy > 0.9).all() and (runs.log_loss < 0.3).all()
    assert runs.gain[0] > 0.5  # so diagnose had the labels
    summary = uci.summary(runs).loc["wine"]
    assert summary.usable.isna().to_dict() == {m: m != "estimator" for m in runs.model}


def test_the_released_call_is_fit_on_nine_tenths_whatever_the_name(tmp_path):
    line().to_csv(tmp_path / "airfoil.csv", index=False)
    config = {"table": "airfoil", "split": 0, "steps": 16000, "chains": 4, "data": "0" * 16}
    old = {"study": "uci", "revision": 1, "config": config, "status": "finished"}
    Store(tmp_path / "uci").save("airfoil-split0-0123456789", old | {"metrics": {"rmse": 1}}, {})
    runs = uci.run(tmp_path, "airfoil", 2, 100, 1, tmp_path)
    assert runs[["model", "training_rows", "steps"]].values.tolist() == [["fit", 90, 100]] * 2
    released = "splits steps chains rmse rmse_error nll coverage median_rhat rhat median_ess"
    row = uci.summary(runs).loc["airfoil"]
    assert {*released.split(), "temperature", "converged", "longest_seconds"} <= {*row.index}
    assert len(pd.read_csv(tmp_path / "uci/summary.csv")) == 3


def test_a_new_revision_of_the_networks_keeps_the_peers(tmp_path, monkeypatch):
    line().to_csv(tmp_path / "t.csv", index=False)
    run = partial(uci.run, tmp_path, splits=1, chains=1, out=tmp_path, models="fit, gp")
    before = run(steps=100).seconds
    monkeypatch.setattr(scoring, "REVISION", scoring.REVISION + 1)
    assert (run(steps=100).seconds == before).tolist() == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "70/30"}, "Unknown protocol '70/30'"),
        ({"models": "logistic"}, "Unknown model 'logistic'"),
        ({"protocol": "classes", "tables": "t"}, "Unknown table 't'.*wine"),
        ({"protocol": "report"}, "Unknown table 'airfoil'"),
        ({"protocol": "report", "tables": "wine", "models": "gp"}, "None of the models"),
        ({"splits": 0}, "splits must be"),
    ],
)
def test_a_wrong_request_stops_before_any_fit(options, message, tmp_path):
    line().to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(ValueError, match=message):
        uci.run(tmp_path, out=tmp_path / "store", **options)
    assert not (tmp_path / "store").exists()


def test_the_pages_are_those_of_the_results():
    blocks = report.blocks_of(PAPER)
    cells = nbformat.read(ROOT / "nbs/guides/speed.ipynb", 4).cells
    pages = [page.read_text("utf-8") for page in PAPER.glob("*.md")]
    text = "\n".join([*pages, *(c.source for c in cells)])
    assert [name for name, block in blocks.items() if block not in text] == []
    assert filled(text, blocks) == text


@pytest.fixture
def records(tmp_path):
    """Made-up records of all that the report plans. Each score is 0.1, but for the coverage."""
    for name in tables.MOST:
        line().to_csv(tmp_path / f"{name}.csv", index=False)
    metrics = dict.fromkeys(["rmse", "nll", "gaussian_nll", "log_loss", "accuracy"], 0.1)
    metrics |= {"coverage": 0.95, "seconds": 6, "yardstick_seconds": 2, "training_rows": 90}
    metrics |= {"steps": 1000, "ok": False, "usable": True, "median_rhat": 1.1, "median_ess": 50}
    return {
        (config["table"], config["model"], config["split"]): {
            "study": "uci",
            "revision": scoring.revision_of(config["model"]),
            "config": config,
            "metrics": metrics.copy(),
            "provenance": {"hardware": {"cpu": "made up"}},
        }
        for _, config in runner.plan(tmp_path, None, None, {}, None, "report")
    }


def test_each_goal_is_judged_on_its_own_runs(records):
    records["airfoil", "estimator", 0]["metrics"]["gaussian_nll"] = -1.01
    records["airfoil", "estimator", 1]["metrics"]["rmse"] = 9  # not the published split
    records["concrete", "estimator", 4]["metrics"]["coverage"] = 0.7
    records["digits", "boosting", 0]["metrics"]["log_loss"] = 0.09
    records["wine", "boosting", 0]["metrics"]["log_loss"] = 9
    records["yacht", "estimator", 2]["config"]["steps"] = 200
    records["energy", "estimator", 2]["revision"] -= 1
    timing = {"table": "concrete", "samplers": {"ratio": 9.9}}
    goals = tables.goal_table(tables.counted(records.values()), timing)
    assert goals.groupby("Work").Met.agg(list).to_dict() == {
        "airfoil": ["yes", "yes"],
        "bikesharing": ["yes", "no"],
        "concrete": ["yes", "yes", "no"],
        "energy": ["", "", ""],
        "yacht": ["", "", ""],
        "breast_cancer": ["yes"],
        "wine": ["yes"],
        "digits": ["no"],
        "`fit` on concrete": ["no"],
    }
    records["wine", "boosting", 0]["config"]["data"] = "another"
    with pytest.raises(ValueError, match="2 versions of wine"):
        tables.counted(records.values())


def test_what_the_report_plans_fills_its_page(records, tmp_path):
    folder = tmp_path / "papers/uci"
    shutil.copytree(PAPER, folder, ignore=shutil.ignore_patterns("results", "figures"))
    shutil.copytree(ROOT / "nbs/guides", tmp_path / "nbs/guides")
    for key, record in records.items():
        Store(folder / "results/uci").save("-".join(map(str, key)), record, {})
    report.write_report(tmp_path)
    page = (folder / "scores.md").read_text("utf-8")
    assert "not run" not in page.partition("<!-- machine -->")[2]
    assert "| wine | **the estimator** | 0.100 ± 0.000 | 10.0% | 3.0 (6.0 s) |" in page
    assert "| airfoil | the estimator | 1,000 | 6 of 6 | 0 of 6 | 1.10 | 50 |" in page
    assert (folder / "figures/splits.png").exists()


@needs_bench
@pytest.mark.parametrize("columns", [False, True])
def test_nuts_samples_the_posterior_of_fit(columns):
    import jax

    split = nuts.standardised(tenth(line(), 0))
    maker = Maker(partial(scoring.fifty_relus, 2), None, 0)
    problem = assemble(maker, split[:2], likelihood_of("gaussian"), chains=1, batch_size=100)
    target, weights = problem.target, problem.weights
    weights[VARIANCES][:] = torch.tensor([0.01, 0.002])
    weights[NOISE][:] = 0.3
    groups = zip(target.prior.groups, weights[VARIANCES][0].sqrt().tolist(), strict=True)
    prior_std = {name: std for group, std in groups for name in group.names}
    density = partial(nuts.jax_log_density, split=split, prior_std=prior_std, columns=columns)
    ours = target.gradient(weights, target.data.batch(0))
    theirs = jax.grad(density)({name: weights[name][0].numpy() for name in ours})
    for name, slope in ours.items():
        np.testing.assert_allclose(-theirs[name], slope[0], rtol=1e-5, atol=1e-4)


@needs_bench
def test_a_short_timing_is_stored_and_labelled(tmp_path, monkeypatch):
    monkeypatch.setenv("NGLD_DATA", str(tmp_path))
    monkeypatch.setattr(speed, "measure_tables", partial(speed.measure_tables, steps=200))
    executed("run_speed", part="tables", rounds=1, draws=10, out=tmp_path)
    record = read_record(tmp_path / "table_speed.json")
    assert record["table"] == "a synthetic table"
    assert tables.goal_table(tables.counted([]), record).Measured.iloc[-1] == "not run"
    ours, theirs = record["samplers"]["fit"], record["samplers"]["nuts"]
    ratio = ours["median_ess"] / theirs["median_ess"] * theirs["seconds"] / ours["seconds"]
    assert record["samplers"]["ratio"] == pytest.approx(ratio)
    assert speed.sampler_table(record).Ratio.tolist() == [f"{ratio:.1f}", "1.0"]
    gradient = record["gradients"]["50 ReLUs"]
    assert gradient["flops"] == 2 * 927 * (2 * 8 * 50 + 3 * 50)
    assert speed.gradient_table(record)["Share of that"][0] == f"{gradient['share']:.0%}"


def test_a_named_folder_must_have_concrete(tmp_path):
    line().to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(ValueError, match="Unknown table 'concrete'"):
        speed.timing_table(tmp_path)
