"""A borrowed machine: no kernel, a deadline, and results that come home in an archive."""

import gzip
import io
import os
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import pytest
from conftest import ROOT

from ngld_nb import cli
from ngld_nb.files import encoded
from ngld_nb.runs import parcels, runner
from ngld_nb.runs.settings import Settings
from ngld_nb.runs.store import Store
from ngld_nb.studies import archives, bnn, eksgld, loans
from ngld_nb.studies.eksgld.sources import SOURCES, Source

PRESET = """
[loan.first]
dataset = digits
method = eksgld, sgd
epochs = 3
train_size = 200
test_size = 40
[loan.second]
study = bnn
method = la-kfac
samples = 4
map_epochs = 50
datasets = 3
"""
HIDDEN = "papermill ipykernel nbconvert nbformat jupyter_client pooch arviz_stats dask seaborn"


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The folder in which the command ran to its end, with Jupyter and the downloader hidden."""
    folder = tmp_path_factory.mktemp("bare")
    (folder / "loan.ini").write_text(PRESET)
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({HIDDEN.split()}))\n"
        "runpy.run_module('ngld_nb.cli', run_name='__main__')"
    )
    flags = ["run", "--preset=loan", "--settings=loan.ini", "--device=cpu", "--archive=out.gz"]
    env = os.environ | {"LOKY_MAX_CPU_COUNT": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code, *flags], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "All is done" in done.stdout, done.stderr
    return folder


def scores(root):
    records, faults = Store(root).scan()
    assert not faults
    return {name: [r.get(k) for k in ("config", "sets", "last")] for name, r in records.items()}


def test_commands_that_stop_at_their_deadlines_give_the_unbroken_run(
    unbroken, tmp_path, monkeypatch, capsys
):
    """On a clock by which each call takes a minute, and each command has two and a half."""
    clock = SimpleNamespace(now=0.0)

    def taking_a_minute(call):
        def timed(*arguments):
            clock.now += 60
            return call(*arguments)

        return timed

    for module in (cli, runner, loans):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(eksgld.sweeps, "STINT", 0)
    monkeypatch.setattr(eksgld.sweeps, "stint", taking_a_minute(eksgld.sweeps.stint))
    monkeypatch.setattr(bnn.runner, "_fit", taking_a_minute(bnn.runner._fit))
    flags = [f"--settings={unbroken}/loan.ini", "--preset=loan", "--device=cpu", "--minutes=2.5"]
    seen = []
    for trip in range(5):
        start, archive = clock.now, tmp_path / f"{trip}.gz"
        cli.main(["run", *flags, f"--out={tmp_path}/away", f"--archive={archive}"])
        assert clock.now - start == (120 if trip < 4 else 60)
        assert ("Time is up" in capsys.readouterr().out) == (trip < 4)
        cli.main(["merge", str(archive), f"--out={tmp_path}/home"])
        seen.append([name.split("-")[-3] for name in scores(tmp_path / "home")])
    assert [len(names) for names in seen] == [0, 1, 2, 3, 3] and seen[1] == ["eksgld"]
    assert "runs added 0, extended 1, kept 2" in capsys.readouterr().out
    assert scores(tmp_path / "home") == scores(unbroken / "results")
    eksgld.sweep("loan", settings=unbroken / "loan.ini", out=tmp_path / "home", device="cpu")
    assert "2 of 2 runs are already done" in capsys.readouterr().out


def test_hmc_is_kept_where_its_r_hat_cannot_be_computed(tmp_path, monkeypatch):
    options = {"method": "hmc", "iterations": 16, "leapfrog_steps": 2}
    assert bnn.run(out=tmp_path / "a", **options).record["sets"]["0"]["rhat"] > 1
    monkeypatch.setitem(sys.modules, "arviz_stats", None)
    first = bnn.run(out=tmp_path / "b", **options).record["sets"]["0"]
    assert not first["diverged"] and "rhat" not in first


def test_on_a_gpu_the_first_training_set_shares_its_block(tmp_path):
    configs = bnn.config.expand({"method": "sgld", "compared": "20", "datasets": "3"})
    work = bnn.sweeps.work(configs, Store(tmp_path), "cuda", compare=False)
    ((name, _),) = (job for stage in work.stages for job in stage())
    assert name.endswith("training set 0, and 29 more fits")


def test_a_merged_run_is_drawn_without_its_samples(unbroken, tmp_path):
    archives.merge(unbroken / "out.gz", Store(tmp_path))
    result = bnn.run(method="la-kfac", samples=4, map_epochs=50, datasets=3, out=tmp_path)
    assert "not in this store" in bnn.run_figure(result).axes[0].get_title()


def test_the_archive_follows_each_run_and_survives_a_failure(unbroken, tmp_path, monkeypatch):
    counts = []

    def failing(*_):
        counts.append(len(archives.read_runs(tmp_path / "records.json.gz")))
        raise MemoryError("out of memory")

    monkeypatch.setattr(bnn.runner, "_fit", failing)
    monkeypatch.setattr(loans.Exporter, "write_if_due", loans.Exporter.write)
    with pytest.raises(SystemExit) as stop:
        cli.main(["run", f"--settings={unbroken}/loan.ini", "--preset=loan", f"--out={tmp_path}"])
    assert stop.value.code == 1 and counts == [2, 2, 2]


def test_merging_joins_training_sets_and_replaces_none(unbroken, tmp_path):
    ((name, theirs),) = (
        r for r in archives.read_runs(unbroken / "out.gz").items() if "af1" in r[0]
    )
    own = {"0": {"diverged": True}, "7": theirs["sets"]["1"]}
    Store(tmp_path).save(name, bnn.runner.with_sets(theirs, own), {})
    cli.main(["merge", str(unbroken / "out.gz"), f"--out={tmp_path}", "--study=BNN"])
    (record,) = Store(tmp_path).scan()[0].values()
    assert record["sets"] == theirs["sets"] | own
    assert (record["metrics"]["datasets"], record["metrics"]["diverged"]) == (4, 1)


RECORD = dict.fromkeys(["study", "revision", "config", "status", "metrics", "files"], {})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"plain text", "is no archive"),
        (gzip.compress(encoded({"runs": {"a": RECORD}}))[:-9], "is damaged"),
        (gzip.compress(encoded({"other": 1})), "is no archive"),
        (gzip.compress(encoded({"runs": {"a": RECORD, "../up": RECORD}})), "'../up' is no run"),
        (gzip.compress(encoded({"runs": {"a": {"config": 1}}})), "'a' is no run"),
        (gzip.compress(encoded({"format_version": 2, "runs": {}})), "Upgrade ngld_nb"),
        (gzip.compress(b" " * 2000), "holds over 1,000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_named_and_changes_nothing(content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "LARGEST", 1000)
    (tmp_path / "bad.gz").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        archives.merge(tmp_path / "bad.gz", Store(tmp_path / "store"))
    assert [path.name for path in tmp_path.iterdir()] == ["bad.gz"]


def test_the_first_formats_of_archives_parts_and_split_records_still_open(tmp_path):
    formats = ROOT / "tests/formats"
    assert archives.merge(formats / "v1-archive.json.gz", Store(tmp_path)) == {"added": 3}
    assert scores(tmp_path) == scores(formats / "v1-bnn")
    assert parcels.unpack(formats / "v1-parts", tmp_path) == []
    assert (tmp_path / "greeting.txt").read_text() == "hello\n"
    (record,) = Store(formats / "v2-sets").scan()[0].values()
    assert record["sets"] == {str(number): number for number in range(52)}


def test_a_presets_data_arrives_whole(tmp_path, monkeypatch, capsys):
    home, away, parts = (tmp_path / name for name in ("home", "away", "the parts"))
    (home / "images").mkdir(parents=True)
    (home / "images/batch").write_bytes(os.urandom(5000))
    (home / "unrelated").write_bytes(b"x")
    monkeypatch.setitem(SOURCES, "cifar10", [Source("", "", "images")])
    monkeypatch.setitem(SOURCES, "mnist", [])
    cli.main(["pack", f"--to={parts}", f"--data={home}", "--mib=0.002"])
    assert max(part.stat().st_size for part in parts.iterdir()) <= 0.002 * 2**20
    held = (parts / "data-001.part").rename(tmp_path / "held")
    cli.main(["unpack", str(parts), f"--data={away}"])
    assert "Still to come: data-001.part." in capsys.readouterr().out
    held.rename(parts / "data-001.part")
    cli.main(["unpack", str(parts), f"--data={away}"])
    assert [path.name for path in away.iterdir()] == ["images"]
    assert (away / "images/batch").read_bytes() == (home / "images/batch").read_bytes()


def test_parts_cannot_write_outside_the_data_root(tmp_path, monkeypatch):
    def add_outside(tar, *_):
        tar.addfile(tarfile.TarInfo("../outside"), io.BytesIO())

    monkeypatch.setattr(tarfile.TarFile, "add", add_outside)
    parcels.pack(tmp_path, [tmp_path], tmp_path / "parts", 1000)
    with pytest.raises(ValueError, match="cannot be unpacked"):
        parcels.unpack(tmp_path / "parts", tmp_path / "data")
    assert not (tmp_path / "outside").exists()


def test_the_gpu_preset_starts_with_the_six_resnet_runs():
    first = eksgld.sweeps.plan(Settings.read(), "gpu")[:6]
    assert {(c.model, c.variant, c.epochs) for c in first} == {("resnet18", "released", 10)}
    assert len({c.method for c in first}) == 6 and bnn.sweeps.plan(Settings.read(), "gpu")
