"""An ensemble that grows by members."""

import shutil

import numpy as np
import pytest
import torch
from conftest import ROOT, one_core

from ngld_nb.files import NewerFormat, read_checkpoint, write_checkpoint
from ngld_nb.runs.store import Store
from ngld_nb.studies.bnn import draws, run
from ngld_nb.studies.bnn.comparison import comparisons
from ngld_nb.studies.bnn.config import configure


@pytest.fixture
def trained(monkeypatch):
    """The numbers of the members that each call to Adam trains."""
    calls = []
    adam = draws.adam

    def recorded(*arguments, **options):
        calls.append(list(options["chain_ids"]))
        return adam(*arguments, **options)

    monkeypatch.setattr(draws, "adam", recorded)
    with one_core():
        yield calls


def ensemble(out, samples, datasets=1, **parameters):
    parameters = {"iterations": 10, "samples": samples, "datasets": datasets} | parameters
    return run("af1", "ensemble", out=out, **parameters)


def assert_same(one, other):
    assert one.record["sets"] == other.record["sets"]
    ours, theirs = (dict(np.load(result.folder / "samples.npz")) for result in (one, other))
    np.testing.assert_equal(ours, theirs)
    assert "members" not in ours


@pytest.mark.parametrize("parameters", [{}, {"variation": "frozen"}, {"compared": 2}])
def test_only_new_members_are_trained_and_the_result_is_the_same(parameters, trained, tmp_path):
    for samples in (3, 4, 7):
        grown = ensemble(tmp_path / "grown", samples, datasets=2, **parameters)
    assert trained == [[0, 1, 2]] * 2 + [[3]] * 2 + [[4, 5, 6]] * 2
    assert_same(grown, ensemble(tmp_path / "whole", 7, datasets=2, **parameters))


def test_a_smaller_ensemble_trains_nothing_and_leaves_the_members(trained, tmp_path):
    ensemble(tmp_path / "cut", 5)
    cut = ensemble(tmp_path / "cut", 3)
    ensemble(tmp_path / "cut", 6)
    assert trained == [[0, 1, 2, 3, 4], [5]]
    assert_same(cut, ensemble(tmp_path / "whole", 3))


@pytest.mark.parametrize(
    "other", [{"seed": 1}, {"iterations": 11}, {"step_size": 0.02}, {"variation": "start-1"}]
)
def test_other_settings_share_no_members(other, trained, tmp_path):
    ensemble(tmp_path, 2)
    ensemble(tmp_path, 3, **other)
    assert trained == [[0, 1], [0, 1, 2]]


def test_a_full_ensemble_is_not_kept(trained, tmp_path):
    ensemble(tmp_path, 200, compared=2)
    assert not (tmp_path / "members").exists()


def test_damaged_members_are_named_once_and_trained_again(trained, tmp_path, capsys):
    ensemble(tmp_path, 2)
    (path,) = tmp_path.glob("members/*/set-0.pt")
    path.write_bytes(path.read_bytes()[:1000])
    ensemble(tmp_path, 3)
    assert capsys.readouterr().out.count("set-0.pt is damaged") == 1
    assert trained[-1] == [0, 1, 2]
    assert len(read_checkpoint(path)["weights"]) == 3


def test_newer_members_are_refused_and_left_alone(trained, tmp_path):
    ensemble(tmp_path, 2)
    (path,) = tmp_path.glob("members/*/set-0.pt")
    write_checkpoint(path, {}, version=2)
    with pytest.raises(NewerFormat, match="Upgrade"):
        ensemble(tmp_path, 3)
    assert torch.load(path)["format_version"] == 2


def test_version_1_members_reach_the_workers(tmp_path):
    sample = ROOT / "tests/formats/v1-members.pt"  # one member, of another seed
    with one_core():
        small = ensemble(tmp_path, 2, datasets=2)
    shutil.copy(sample, next(tmp_path.glob("members/*/set-0.pt")))
    grown = ensemble(tmp_path, 3, datasets=2)
    before, after = (np.load(one.folder / "samples.npz")["weights"] for one in (small, grown))
    np.testing.assert_array_equal(after[:1], torch.load(sample)["weights"])
    assert (after[0] != before[0]).any() and (after[1] == before[1]).all()


@pytest.mark.parametrize(("sizes", "compared"), [((20,), 20), ((20, 200), 200)])
def test_the_full_ensemble_is_compared_in_place_of_its_cut_ones(sizes, compared, tmp_path):
    plan = [configure(method="ensemble", samples=size) for size in sizes]
    plan.append(configure(method="ensemble", compared=20))
    (comparison,) = comparisons(Store(tmp_path), plan)
    assert comparison.members == [configure(method="ensemble", samples=compared)]
