"""Sweeps on this machine's cores and on a real Dask cluster, with things killed."""

import os
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from conftest import one_core
from distributed import Client, LocalCluster
from forking import running

from ngld_nb import cli
from ngld_nb.files import write_checkpoint
from ngld_nb.metrics.discrepancy import mmd_matrix
from ngld_nb.runs import executors
from ngld_nb.runs.settings import Settings
from ngld_nb.runs.store import Store
from ngld_nb.runs.workers import Failed, Workers, alone, open_workers
from ngld_nb.studies import bnn, eksgld
from ngld_nb.studies.bnn import comparison, runner
from ngld_nb.studies.eksgld.config import configure
from ngld_nb.studies.presets import run_preset, status

PRESET = """
[tiny.images]
dataset = digits
method = sgd, eksgld
variant = corrected
epochs = 12
train_size = 300
test_size = 40
[tiny.fits]
study = bnn
method = sgld, la-kfac
steps = 4 5 6
iterations = 500
samples = 10
map_epochs = 100
datasets = 4
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    file = tmp_path_factory.mktemp("preset") / "settings.ini"
    file.write_text(PRESET)
    return file


@pytest.fixture(scope="module")
def reference(settings, tmp_path_factory):
    """The preset's store, computed in this process."""
    out = tmp_path_factory.mktemp("reference")
    with one_core():
        run_preset("tiny", settings=settings, device="cpu", out=out)
    return out


@pytest.fixture
def out(reference, tmp_path):
    """An empty store, but for the KSD experiments, which never leave the driver."""
    (ksd,) = reference.glob("ksd-*")
    return shutil.copytree(ksd, tmp_path / "store" / ksd.name).parent


def numbers(root):
    """Everything in a store but its times and provenance, with the arrays' bytes."""
    store = Store(root)
    records, faults = store.scan()
    assert not faults and not list(root.glob("*/*.pt"))
    assert len(pd.read_csv(root / "summary.csv")) == len(records)
    keys = ("config", "sets", "last", "ensemble", "lengthscale", "weights", "functions")
    return {
        name: [store.load(name).get(key) for key in keys]
        + [v.tobytes() for f in sorted(record["files"]) for v in np.load(root / name / f).values()]
        for name, record in records.items()
    }


@contextmanager
def driver(settings, out, scheduler=None):
    """A sweep in a process of its own, which saves a checkpoint after every epoch."""
    code = (
        "from ngld_nb.studies import presets; presets.eksgld.STINT = 0\n"
        f"presets.run_preset('tiny', settings={str(settings)!r}, out={str(out)!r}, device='cpu',"
        f" scheduler={scheduler!r})"
    )
    with one_core(), running(code, out.parent) as process:
        yield process


def printed_by(process, out):
    process.join()
    assert process.exitcode == 0
    return (out.parent / f"{process.pid}.log").read_text()


def wait_for(out, pattern, process):
    while not list(out.glob(pattern)):
        assert process.is_alive(), "The sweep ended too soon."
        time.sleep(0.005)


def loopback_cluster(workers):
    return LocalCluster(
        n_workers=workers, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )


def test_a_cluster_gives_the_local_numbers_though_a_worker_and_the_driver_die(
    settings, reference, out
):
    with loopback_cluster(2) as cluster, Client(cluster) as client:
        with driver(settings, out, cluster.scheduler_address) as first:
            wait_for(out, "digits-*/checkpoint-cpu.pt", first)
            pids = client.run(os.getpid)
            while not (busy := [w for w, tasks in client.processing().items() if tasks]):
                assert first.is_alive()
            os.kill(pids[busy[0]], signal.SIGKILL)
            wait_for(out, "af1-*/result.json", first)
        done = status(Settings.read(settings), "tiny", None, Store(out)).done.tolist()
        assert done[0] == 2 and 0 < done[1] < 16

        with driver(settings, out, cluster.scheduler_address) as second:
            printed = printed_by(second, out)
        assert "2 of 2 runs are already done" in printed and f"{done[1]} of 16 fits" in printed

        one = bnn.run(
            method="la-kfac",
            samples=10,
            map_epochs=100,
            datasets=2,
            out=out / "one",
            scheduler=cluster.scheduler_address,
        )
        with pytest.raises(ValueError, match="Unknown device 'tpu'"):
            bnn.run(device="tpu", out=out / "one", scheduler=cluster.scheduler_address)
    assert numbers(out) == numbers(reference)
    assert one.record["sets"]["1"] == Store(reference).read(one.folder.name)["sets"]["1"]


def test_two_sweeps_share_a_store(settings, reference, out):
    with driver(settings, out) as first, driver(settings, out) as second:
        printed = printed_by(first, out) + printed_by(second, out)
    assert printed.count("Accuracy") == 2  # neither image run was trained twice
    assert numbers(out) == numbers(reference)


def test_a_stopped_sweep_resumes_from_its_checkpoint(settings, reference, out, monkeypatch):
    stints, stint = [], eksgld.sweeps.stint

    def counted(*arguments):
        stints.append(None)
        if len(stints) == 6:
            raise KeyboardInterrupt
        return stint(*arguments)

    monkeypatch.setattr(eksgld.sweeps, "STINT", 0)
    monkeypatch.setattr(eksgld.sweeps, "stint", counted)
    sweep = partial(eksgld.sweep, "tiny", settings=settings, out=out, device="cpu")
    with one_core():
        with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps its last traceback
            sweep()
        with Store(out).claim_if_free(next(out.glob("digits-*")).name) as folder:
            assert folder and kept.traceback
        results = sweep()
    assert len(stints) == 2 * 12 + 1
    assert all(numbers(out)[r.folder.name] == numbers(reference)[r.folder.name] for r in results)


def test_a_comparison_resumes_from_its_tiles(settings, reference, tmp_path, monkeypatch):
    out, tiles = shutil.copytree(reference, tmp_path / "store"), []
    (folder,) = out.glob("*comparison*")
    shutil.rmtree(folder)

    def counted(xs, ys, compute=comparison.mean_distances):
        tiles.append(None)
        if len(tiles) == 3:
            raise KeyboardInterrupt
        return compute(xs, ys)

    monkeypatch.setattr(comparison, "TILE", 30)
    monkeypatch.setattr(comparison, "mean_distances", counted)
    with pytest.raises(KeyboardInterrupt):
        bnn.sweep("tiny", settings=settings, out=out)
    bnn.sweep("tiny", settings=settings, out=out)
    assert len(tiles) == 2 * 3 + 1 and numbers(out) == numbers(reference)
    stored = Store(out).read(folder.name)["weights"]
    direct = mmd_matrix([np.load(out / run / "samples.npz")["weights"] for run in stored["runs"]])
    np.testing.assert_allclose(stored["mmd"], direct, rtol=1e-4)


def test_a_local_worker_that_dies_costs_only_its_call(tmp_path, monkeypatch):
    found = {}

    def die_once(marker):  # local, so that the worker need not import this file
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return "survived"

    def job(name, call):
        found[name] = yield call

    calls = {"once": partial(die_once, tmp_path / "died"), "fine": partial(pow, 2, 5)}
    calls["always"] = partial(os._exit, 1)
    monkeypatch.setattr(executors, "cpu_count", lambda: 2)
    with pytest.raises(Failed) as failure, open_workers(None, 2) as workers:
        workers.run((name, job(name, call)) for name, call in calls.items())
    assert found == {"once": "survived", "fine": 32} and list(failure.value.causes) == ["always"]


@pytest.mark.parametrize(
    ("grid", "free_gib", "workers"),
    [
        ("dataset = cifar10\nseed = 0 1 2", 9, 2),
        ("dataset = cifar10\nseed = 0 1 2", 1, 1),
        ("dataset = digits\nseed = 0 1 2", 9, 3),
        ("study = bnn\nmethod = la-kfac\ndatasets = 6", 9, 4),
    ],
)
def test_the_local_pool_fits_in_memory(grid, free_gib, workers, tmp_path, monkeypatch):
    def stop(crew, *_):
        raise InterruptedError(crew.width())

    memory = SimpleNamespace(available=free_gib * 2**30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(executors, "cpu_count", lambda: 8)
    monkeypatch.setattr(Workers, "check", stop)
    monkeypatch.setattr(Workers, "run", stop)
    (tmp_path / "mine.ini").write_text(f"[mine.runs]\n{grid}")
    with pytest.raises(InterruptedError, match=f"^{workers}$"):
        run_preset("mine", settings=tmp_path / "mine.ini", device="cpu")


def test_a_worker_that_has_grown_is_replaced_in_silence(monkeypatch, recwarn):
    monkeypatch.setattr(executors, "cpu_count", lambda: 2)
    grow = "import sys, time; sys.kept = b'x' * 4 * 10**8; time.sleep(1.1)"
    with executors.place(None, 2) as (cores, _):
        first = cores.submit(os.getpid).result()
        cores.submit(exec, grow, {}).result()
        assert cores.submit(os.getpid).result() != first
    assert not recwarn


def test_a_failure_is_reported_at_the_end_and_retried_next_time(settings, reference, out):
    def fussy(block, score=runner.score):
        if block.config.method == "la-kfac" and block.fits[0].number == 0:
            raise MemoryError("out of memory")
        return score(block)

    sweep = partial(run_preset, "tiny", settings=settings, out=out, device="cpu")
    with one_core(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "score", fussy)
        patch.setattr(eksgld.sweeps, "stint", lambda *arguments: 1 / 0)
        with pytest.raises(Failed, match=r"(?s)runs: 3.*ZeroDivision.*set 0\n.*out of memory"):
            sweep()
    assert status(Settings.read(settings), "tiny", None, Store(out)).left.tolist() == [2, 1, 1, 0]
    bnn.write_report(out)
    with one_core():
        sweep()
    assert numbers(out) == numbers(reference)


def test_the_command_writes_its_report_and_then_fails(tmp_path, capsys):
    """A checkpoint that lacks its parts makes one run's call raise."""
    (tmp_path / "mine.ini").write_text("[mine.runs]\ndataset = digits\nepochs = 1\nseed = 0, 1")
    name = configure("digits", epochs=1).name
    write_checkpoint(tmp_path / f"results/{name}/checkpoint-cpu.pt", {"run": name, "threads": 1})
    with one_core(), pytest.raises(SystemExit) as stop:
        cli.main(["reproduce", "--preset=mine", "--device=cpu", f"--settings={tmp_path}/mine.ini"])
    assert stop.value.code == 1
    assert capsys.readouterr().err.endswith(f"  {name}\n    KeyError: 'model'\n")
    assert pd.read_csv(tmp_path / "results/summary.csv").seed.tolist() == [1]
    assert "Some runs failed" in (tmp_path / "results/report.html").read_text()


def test_a_store_of_records_only_grows_without_its_arrays(settings, reference, tmp_path, capsys):
    out = shutil.copytree(reference, tmp_path / "store", ignore=shutil.ignore_patterns("*.npz"))
    (out / "records-only").touch()
    more = tmp_path / "more.ini"
    with one_core():
        more.write_text(PRESET.replace("datasets = 4", "datasets = 5"))
        run_preset("tiny", settings=more, out=out, device="cpu")
        assert "16 of 20 fits" in capsys.readouterr().out and not list(out.glob("*/*.npz"))

        more.write_text(PRESET.replace("4 5 6", "4 5 6 7"))  # a new comparison needs the samples
        run_preset("tiny", settings=more, out=out, device="cpu")
    assert "12 of 20 fits" in capsys.readouterr().out
    assert len(list(out.glob("*comparison*/result.json"))) == 2


def test_a_dry_run_counts_and_writes_nothing(settings, reference, tmp_path, capsys):
    def dry_run(*flags):
        cli.main(["reproduce", "--dry-run", *map(str, flags)])
        return " ".join(capsys.readouterr().out.split())

    printed = dry_run("--preset", "paper", "--out", tmp_path / "new")
    assert "AF#1: fresh fits 0 201000" in printed and "ResNet-18: released runs 0 6" in printed
    assert "days on one CPU core" in printed and not (tmp_path / "new").exists()
    printed = dry_run("--preset", "tiny", "--settings", settings, "--out", reference)
    assert "AF#1: fresh fits 16 0" in printed and printed.endswith("Nothing is left to run.")


def test_a_scheduler_that_goes_away_stops_the_sweep(monkeypatch):
    monkeypatch.setattr(executors, "PATIENCE", 3)

    def job(cluster):
        yield os.getpid
        cluster.close()
        yield os.getpid

    with loopback_cluster(1) as cluster, pytest.raises(ConnectionError, match="has gone"):  # noqa: SIM117
        with open_workers(cluster.scheduler_address, 1) as workers:
            workers.run([("job", job(cluster))])


def test_without_dask_a_scheduler_is_refused(settings, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ValueError, match=r"needs Dask.*\[dask\]"):
        bnn.sweep("tiny", settings=settings, out=tmp_path, scheduler="tcp://127.0.0.1:1")
    assert not list(tmp_path.iterdir())


def test_a_worker_of_another_version_is_refused():
    with pytest.raises(RuntimeError, match="and the driver 0.0.0"):
        alone(os.getpid, version="0.0.0")
