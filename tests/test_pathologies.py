"""Storing and showing the KSD experiments. Their notebook checks the results, at full size."""

import pandas as pd
import pytest
from helpers import executed

from ngld_nb.runs.store import Store
from ngld_nb.studies.bnn import pathologies
from ngld_nb.studies.bnn.pathologies import pathology_figure, pathology_table, run_ksd


@pytest.fixture
def store(tmp_path, monkeypatch):
    small = {"per_mode": 30, "sweeps": 3, "draws": 100, "picks": 20, "thinnings": 4}
    monkeypatch.setattr(pathologies, "SIZES", small)
    return Store(tmp_path / "store")


def test_a_finished_run_is_read_and_another_seed_is_added(store, monkeypatch):
    first = run_ksd(store)
    other = executed("run_ksd", seed=1, out=store.root)["record"]
    assert first["metrics"] != other["metrics"]
    monkeypatch.delattr(pathologies, "_experiments")
    assert run_ksd(store, seed="0") == first
    summary = pd.read_csv(store.root / "summary.csv")
    assert summary.seed.tolist() == [0, 1] and set(summary.study) == {"ksd"}
    assert summary.modes_plain[1] == pytest.approx(sum(other["modes"]["plain"]) / 4)


def test_a_damaged_result_is_named_and_recomputed(store, capsys):
    first = run_ksd(store)
    (path,) = store.root.glob("*/result.json")
    path.write_bytes(path.read_bytes()[:100])
    assert run_ksd(store)["metrics"] == first["metrics"]
    assert f"{path} is damaged" in capsys.readouterr().out


def test_a_bad_seed_leaves_no_folder(store):
    with pytest.raises(ValueError, match="seed must be a whole number"):
        run_ksd(store, seed=-1)
    assert not store.root.exists()


def test_the_figure_and_table_need_only_the_json(store):
    run_ksd(store)
    (record,) = store.scan()[0].values()
    assert record["files"] == {}
    saddle_shares = pathology_figure(record).axes[-1].lines[0].get_ydata()
    assert list(saddle_shares) == record["saddle"]["plain"]
    table = pathology_table(record)
    assert table.Repetitions.tolist() == [3, 4, 4]
    assert table.Truth.tolist() == ["0.250", "0.201", "0.086"]
    assert table.Plain[2].startswith(f"{sum(saddle_shares) / 4:.3f} ± ")
