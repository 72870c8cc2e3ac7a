"""What is committed under papers/ follows from the committed results."""

import re

import pandas as pd
import pytest
from conftest import ROOT
from matplotlib.figure import Figure

from ngld_nb.runs.settings import Settings
from ngld_nb.runs.store import Store
from ngld_nb.studies import bnn, eksgld
from ngld_nb.studies.bnn.cells import placed, view
from ngld_nb.studies.bnn.curves import mark_failures
from ngld_nb.studies.bnn.diffusion import misfit, predicted_path
from ngld_nb.studies.eksgld.arms import group
from ngld_nb.studies.eksgld.costs import on_a_fair_clock
from ngld_nb.studies.pages import refreshed
from ngld_nb.studies.readmes import blocks_by_page

DATA_FILE = r"\| `(\w+)\.csv` \| ([\d,]+) \|"
CLAIMS = {
    "eksgld": lambda records: eksgld.claims.claims_table(
        group(on_a_fair_clock(records.values(), ROOT / "papers/eksgld/results"))
    ),
    "bnn": bnn.claims.claims_table,
}


@pytest.mark.parametrize("study", CLAIMS)
def test_the_verdicts_are_those_of_the_results(study):
    records, faults = Store(ROOT / f"papers/{study}/results").scan()
    committed = pd.read_csv(ROOT / f"papers/{study}/claims.csv")
    assert not faults and committed.verdict.ne("not run").any()
    assert CLAIMS[study](records).values.tolist() == committed.values.tolist()


def test_the_written_tables_are_those_of_the_results():
    for page, blocks in blocks_by_page(ROOT).items():
        text = page.read_text("utf-8")
        assert all(f"<!-- {name} -->" in text for name in blocks)
        assert refreshed(page, blocks) == text, f"Run make report: {page}"


@pytest.mark.parametrize("study", ["eksgld", "bnn", "uci", "beyond"])
def test_no_table_of_numbers_is_typed_by_hand(study):
    page = "".join(path.read_text("utf-8") for path in ROOT.glob(f"papers/{study}/*.md"))
    prose = re.sub(r"<!-- \w+ -->.*?<!-- end -->", "", page, flags=re.DOTALL)
    prose = re.sub(DATA_FILE + ".*", "", prose)  # the next test has those rows
    assert re.findall(r"\| *\d[\d.,]* *[|±]", prose) == []


def test_the_data_files_have_the_rows_that_the_runs_saw():
    rows = dict(re.findall(DATA_FILE, (ROOT / "papers/uci/README.md").read_text("utf-8")))
    records = Store(ROOT / "papers/uci/results/uci").scan()[0].values()
    runs = [r for r in records if r["config"]["table"] in rows and "training_rows" in r["metrics"]]
    assert len({run["config"]["table"] for run in runs}) == len(rows) == 5
    for run in runs:
        share = int(run["config"]["protocol"].split("/")[0]) / 100
        stated = int(rows[run["config"]["table"]].replace(",", ""))
        assert abs(run["metrics"]["training_rows"] - share * stated) < 1


def test_the_prior_alone_predicts_the_map_of_weight_space():
    af1 = view(Store(ROOT / "papers/bnn/results").scan()[0])
    cells = placed(af1, "weights")
    path = predicted_path(af1, cells)
    assert misfit(af1) < 0.01 and len(path) == 10
    assert (path[["x", "y"]] - cells.loc[path.index, ["x", "y"]]).abs().max(axis=None) < 0.3
    assert (path.to_hmc / cells.mmd_weights[path.index] - 1).abs().max() < 0.02


def test_the_results_are_small():
    records = ROOT.glob("papers/*/results/**/*.json")
    drawn = [
        page.parent / figure
        for page in ROOT.glob("papers/*/README.md")
        for figure in re.findall(r"\]\((figures/.*?)\)", page.read_text("utf-8"))
    ]
    assert sum(file.stat().st_size for file in [*records, *drawn]) < 20e6


def test_the_cpu_preset():
    images = pd.DataFrame(map(vars, eksgld.sweeps.plan(Settings.read(), "cpu")))
    assert images.groupby(["model", "variant"]).size().to_dict() == {
        ("lenet4", "corrected"): 1,
        ("lenet4", "released"): 6 * 3 + 1 + 3,
        ("lenet5", "corrected"): 6 * 3 + 3,
        ("lenet5", "printed"): 6,
        ("lenet5", "released"): 6 * 8,
        ("resnet18w16", "corrected"): 1,
        ("resnet18w16", "released"): 6,
    }
    fits = bnn.sweeps.plan(Settings.read(), "cpu")
    grids = 201 * 16 + 130 * 10 + 3 * (201 + 130) + 4
    for_mmd = 140 + 130 + 10  # AF#1's samplers, SWAG and ensembles again, with 200 samples
    assert sum(fits.values()) == grids + for_mmd + (1000 - 16) + (400 - 16) + 2 * (1 + 5) * 4
    assert {key for config in fits for key in config.cuts()} == {"samples", "compared"}


def test_no_cross_hides_another():
    cells = pd.DataFrame(
        {"method": ["sgld", "sgld-cv", "sgld-svrg"], "failed": [True, True, False]}
    )
    ax = Figure().subplots()
    mark_failures(ax, cells.assign(step_size=1e-5, option=None, series=cells.method))
    assert len({tuple(line.get_xydata()[0]) for line in ax.lines}) == len(ax.lines) == 2
