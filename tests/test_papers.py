"""What is committed under papers/ follows from the committed results."""

import pandas as pd
import pytest
from conftest import ROOT

from ngld_nb.runs.settings import Settings
from ngld_nb.runs.store import Store
from ngld_nb.studies import bnn, eksgld
from ngld_nb.studies.eksgld.arms import group

CLAIMS = {
    "eksgld": lambda records: eksgld.claims.claims_table(group(records.values())),
    "bnn": bnn.claims.claims_table,
}


@pytest.mark.parametrize("study", CLAIMS)
def test_the_verdicts_are_those_of_the_results(study):
    records, faults = Store(ROOT / f"papers/{study}/results").scan()
    committed = pd.read_csv(ROOT / f"papers/{study}/claims.csv")
    assert not faults and committed.verdict.ne("not run").any()
    assert CLAIMS[study](records).values.tolist() == committed.values.tolist()


def test_the_results_are_small():
    records = ROOT.glob("papers/*/results/**/result.json")
    drawn = ROOT.glob("papers/*/figures/*.png")
    assert sum(file.stat().st_size for file in [*records, *drawn]) < 20e6


def test_the_cpu_preset():
    images = pd.DataFrame(map(vars, eksgld.sweeps.plan(Settings.read(), "cpu")))
    assert images.groupby(["model", "variant"]).size().to_dict() == {
        ("lenet4", "corrected"): 1,
        ("lenet4", "released"): 6 + 3,
        ("lenet5", "corrected"): 6 * 3 + 3,
        ("lenet5", "printed"): 6,
        ("lenet5", "released"): 6 * 3,
        ("resnet18w16", "corrected"): 1,
        ("resnet18w16", "released"): 6,
    }
    fits = bnn.sweeps.plan(Settings.read(), "cpu")
    assert sum(fits.values()) == 201 * 16 + 130 * 4 + 3 * (201 + 130) + 4
    assert {key for config in fits for key in config.cuts()} == {"samples"}
