"""The tuning and the step costs, and the results that are committed of them."""

from statistics import median

import pandas as pd
import pytest
from conftest import ROOT
from helpers import executed

from ngld_nb.files import read_record
from ngld_nb.studies.eksgld import costs, tuning
from ngld_nb.studies.eksgld.config import configure
from ngld_nb.studies.eksgld.data import Data, digits


@pytest.mark.parametrize("name", tuning.SEARCHES)
def test_each_recipe_is_the_winner_of_its_search(name):
    trials, search = pd.read_csv(ROOT / f"papers/eksgld/tuning/{name}.csv"), tuning.SEARCHES[name]
    options = configure("cifar10", None, search.method, "corrected", temperature=search.temperature)
    assert len(trials) == search.budget + (10 if search.rivals else 2)
    settings = [*trials.columns.difference(["seed", "accuracy", "nll", "chosen"])]
    for _, chosen in trials.loc[trials.chosen, settings].iterrows():
        assert chosen.dropna().to_dict() == options.options
    means = trials.groupby(["chosen", *settings], dropna=False).nll.agg(["mean", "size"])
    means = means["mean"][means["size"] > 1]  # the finalists
    assert len(means) > 1 and means.idxmin()[0]


def test_a_search_never_sees_the_test_set_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(
        tuning, "load", lambda *_, **__: Data(digits().train.first(110), None, None)
    )
    monkeypatch.setitem(tuning.SEARCHES, "sgld", tuning.SEARCHES["sgld"]._replace(budget=3))
    table = tuning.tune("SGLD", "digits", out=tmp_path)
    assert table.seed.tolist() == [100] * 3 + [101] * 2 and table.chosen.sum() == 2
    monkeypatch.setattr(tuning, "Training", None)
    assert tuning.tune("sgld", "digits", out=tmp_path).equals(table)
    executed("run_tuning", search="sgld", dataset="digits", out=tmp_path)  # with nothing to train


def test_step_costs_are_stored_and_tabulated(tmp_path):
    executed("run_speed", part="samplers", models="DigitNet", rounds=1, out=tmp_path)
    record = read_record(tmp_path / "step_costs.json")
    ratio = median(row["ratio"] for row in record["results"]["digitnet"])
    assert costs.cost_table(record).ratio["digitnet"] == pytest.approx(ratio, abs=0.006)
    committed = costs.cost_table(read_record(ROOT / "papers/eksgld/step_costs.json"))
    assert set(committed.index) == {"lenet4", "lenet5", "resnet18", "resnet18w16"}
