"""The store among spreadsheets, copied folders and file systems that cannot lock."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys

import pandas as pd
import pytest
from conftest import ROOT

from ngld_nb.files import NewerFormat, read_record
from ngld_nb.runs.store import Store
from ngld_nb.studies import eksgld

RUN = "demo-0123456789"


def save(store, run, **config):
    record = {"study": "demo", "revision": 1, "status": "finished", "metrics": {"nll": -0.5}}
    with store.claim(run):
        store.save(run, record | {"config": config}, {})
    store.summarise()


@pytest.mark.parametrize("text", ["=A1", "+A1", "-A1", "@SUM(A1)", "\t=A1"])
def test_text_in_the_summary_is_never_a_formula(text, tmp_path):
    save(Store(tmp_path), text, table=text, note="a=b")
    (row,) = pd.read_csv(tmp_path / "summary.csv").itertuples()
    assert (row.table, row.run, row.note, row.nll) == (f"'{text}", f"'{text}", "a=b", -0.5)
    assert Store(tmp_path).read(text)["config"]["table"] == text


@pytest.mark.parametrize("copy", [f"{RUN} (1)", f"{RUN}.bak", f"Copy of {RUN}", "backup"])
def test_a_copied_folder_is_named_and_not_counted(copy, tmp_path):
    store = Store(tmp_path)
    save(store, RUN, seed=0)
    shutil.copytree(tmp_path / RUN, tmp_path / copy)
    save(store, "demo-abcdefabcd", seed=0)  # such as a comparison of other members
    save(store, "renamed", seed=1)
    assert store.scan()[1] == {copy: f"It is a copy of {RUN}."}
    assert list(pd.read_csv(tmp_path / "summary.csv").run) == [RUN, "demo-abcdefabcd", "renamed"]


def test_a_copied_folder_is_not_a_second_seed(tmp_path):
    root = shutil.copytree(ROOT / "tests/formats/v1", tmp_path / "store")
    before = eksgld.write_report(root).tables
    (folder,) = root.glob("*-released-*")
    shutil.copytree(folder, root / f"{folder.name} copy")
    assert eksgld.write_report(root).tables == before


def break_flock(monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.filterwarnings("ignore:.*flock")
def test_without_flock_a_claim_holds_and_ends_with_its_process(tmp_path, monkeypatch):
    killed = f"""
import errno, fcntl, os, pathlib, signal
from unittest.mock import Mock
from ngld_nb.runs.store import Store
fcntl.flock = Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented"))
with Store(pathlib.Path()).claim("{RUN}"):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert (
        subprocess.run([sys.executable, "-c", killed], cwd=tmp_path).returncode == -signal.SIGKILL
    )
    break_flock(monkeypatch, errno.ENOSYS)
    store = Store(tmp_path)
    with store.claim_if_free(RUN, timeout=60) as first, store.claim_if_free(RUN) as second:
        assert first and not second
    save(store, RUN)
    assert store.load(RUN)


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_lock_that_fails_is_named(number, tmp_path, monkeypatch):
    break_flock(monkeypatch, number)
    with pytest.raises(OSError, match=f"Cannot lock .*{RUN}.*supports file locks"):
        save(Store(tmp_path), RUN)


def test_finished_sets_are_written_once_and_a_damaged_part_is_named(tmp_path):
    store = Store(tmp_path)
    head = {"study": "bnn", "revision": 1, "config": {}, "status": "finished", "metrics": {}}

    def save(count):
        record = head | {"sets": {str(number): number for number in range(count)}}
        store.save("run", record, {})
        assert store.read("run")["sets"] == record["sets"]
        return {path: path.stat().st_ino for path in tmp_path.glob("run/sets-*")}

    assert not save(49) and store.read("run")["format_version"] == 1
    first, later = save(51), save(120)
    assert len(later) == 2 and first.items() < later.items()
    with pytest.raises(NewerFormat):  # as the first release reads it
        read_record(tmp_path / "run/result.json")
    (part,) = first
    part.write_text("{}")
    assert store.scan()[1] == {"run": f"{part.name} is damaged: it has no format version."}
    save(120)
