import copy

import numpy as np
import pandas as pd
import pytest

from ngld_nb import cli
from ngld_nb.files import read_record
from ngld_nb.runs.store import Store
from ngld_nb.studies.eksgld import run, write_report
from ngld_nb.studies.eksgld.arms import group
from ngld_nb.studies.eksgld.costs import on_a_fair_clock
from ngld_nb.studies.eksgld.figures import FIGURES, figure


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """Short runs on the digits, relabelled as LeNet-5 so that they have published rows."""
    out = tmp_path_factory.mktemp("runs")
    tried = [{"seed": 0}, {"seed": 1}, {"lr": 0.001}, {"method": "sgd", "lr": 1e6}]
    found = [run("digits", epochs=2, out=out, **options).record for options in tried]
    for record in found:
        record["config"]["model"] = "lenet5"
    return found


def test_table_2(records, tmp_path):
    for i, record in enumerate([*records, records[0]]):  # a copied folder is no new seed
        Store(tmp_path).save(f"run{i}", record, {})
    (tmp_path / "<img src=x>").mkdir()
    (tmp_path / "<img src=x>/result.json").write_text("{")
    report = write_report(tmp_path)
    assert "Left out: &lt;img src=x&gt;. result.json is damaged" in report.overview.markup
    shown = report.tables[2].markup
    assert shown.index("LeNet-5") < shown.index("LeNet-4") < shown.index("ResNet-18")

    table = pd.read_csv(tmp_path / "eksgld/tables/table2.csv").query("status != 'not run'")
    diverged, pair, other = table.itertuples()
    accuracies = [100 * record["metrics"]["accuracy"] for record in records[:2]]
    assert (pair.method, pair.seeds, pair.changes) == ("EKSGLD", 2, "reduced, epochs=2")
    assert pair.accuracy == pytest.approx(np.mean(accuracies), rel=1e-5)
    assert pair.accuracy_sd == pytest.approx(np.std(accuracies, ddof=1), rel=1e-5)
    assert (pair.accuracy_published, pair.released_tace_published) == (65.30, 0.3137)
    assert (other.seeds, other.changes) == (1, "reduced, epochs=2, lr=0.001")
    assert diverged.status.startswith("diverged at step") and np.isnan(diverged.accuracy)


def note(drawn):
    return " ".join(drawn.artists[0].get_text().split())


def test_a_figure_draws_the_mean_and_names_the_rest(records):
    drawn = figure(3, group(records))
    lenet5, _ = drawn.axes
    ours, published = lenet5.lines
    mean = np.mean([record["last"]["rotation"]["accuracy"] for record in records[:2]], axis=0)
    np.testing.assert_allclose(ours.get_ydata(), 100 * mean)
    assert published.get_xydata().tolist() == [[0, 65.30]]
    assert [ax.get_title("left") for ax in drawn.axes] == ["(a) CIFAR-10, LeNet-5", "(b)"]
    assert note(drawn) == (
        "The released methods. MNIST, LeNet-4 was not run. CIFAR-10, LeNet-5: SGD diverged; "
        "EKSGLD reduced, epochs=2; the others not run. CIFAR-10, ResNet-18 was not run."
    )


@pytest.mark.parametrize("number", FIGURES)
def test_the_note_fits_between_the_title_and_the_panels(records, number):
    drawn = figure(number, group(records))
    drawn.draw_without_rendering()
    text = drawn.artists[0].get_window_extent()
    assert text.x1 < drawn.bbox.x1 and drawn.axes[0].get_tightbbox().y1 < text.y0


def test_unlike_times_are_flagged(records):
    other = copy.deepcopy(records[1])
    other["provenance"]["hardware"]["threads"] += 1
    for second, flagged in [(records[1], False), (other, True)]:
        assert ("unlike hardware" in note(figure(1, group([records[0], second])))) == flagged


def test_measured_step_costs_replace_a_busy_machines_clock(tmp_path, monkeypatch):
    record = run("digits", method="ksgld", epochs=2, out=tmp_path).record
    monkeypatch.setattr(cli, "_report", lambda *_: None)
    cli.main(["report", "--time-methods", f"--out={tmp_path}"])
    rounds = read_record(tmp_path / "method_costs.json")["results"]["digitnet"]["released ksgld"]
    drawn = figure(1, group(on_a_fair_clock([record], tmp_path)))
    epoch = np.median(rounds) * record["config"]["train_size"] / 200
    np.testing.assert_allclose(drawn.axes[1].lines[0].get_xdata(), [epoch, 2 * epoch])
    assert "a step's cost" in note(drawn)


def test_an_empty_threshold_is_not_drawn_as_zero_accuracy(records):
    assert records[0]["last"]["thresholds"]["count"][-1] == 0
    assert np.isnan(FIGURES[2][0].curve(records[0])[1][-1])


def test_an_accuracy_of_a_few_images_is_not_drawn():
    kept = {"tau": [0, 0.5, 1], "count": [10_000, 100, 99], "accuracy": [0.5, 0.75, 1]}
    _, drawn = FIGURES[2][0].curve({"reported": "last", "last": {"thresholds": kept}})
    np.testing.assert_array_equal(drawn, [50, 75, np.nan])


@pytest.mark.parametrize("accuracies", [(0.985, 0.994), (0.1, 0.994)])
def test_mnist_accuracy_can_be_read_off_its_axis(records, accuracies):
    record = copy.deepcopy(records[0])
    record["config"]["model"] = "lenet4"
    for row, accuracy in zip(record["history"], accuracies, strict=True):
        row["accuracy"] = accuracy
    ax = figure(1, group([record])).axes[0]
    low, high = ax.get_ylim()
    assert sum(low <= tick <= high for tick in ax.get_yticks()) >= 3


def test_revisions_are_never_averaged(records):
    old = copy.deepcopy(records[1]) | {"revision": 0}
    labels = [arm.label for arm in group([old, records[0]])]
    assert labels == ["reduced, epochs=2", "reduced, epochs=2, revision 0"]


def test_a_missing_store_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="no result store"):
        write_report(tmp_path / "typo")
