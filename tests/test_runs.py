"""Storing, resuming and sweeping, on the digits."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from forking import running

from ngld_nb import metrics
from ngld_nb.files import NewerFormat
from ngld_nb.runs.store import Store
from ngld_nb.studies.eksgld import make_model, run, runner, sweep, training, write_report
from ngld_nb.studies.eksgld.data import digits
from ngld_nb.studies.eksgld.evaluation import predict
from ngld_nb.studies.eksgld.recipes import METHODS, VARIANTS

SMALL = {"train_size": 250, "test_size": 40, "device": "cpu"}


def arrays(folder):
    return {(f.name, k): v.tobytes() for f in folder.glob("*.npz") for k, v in np.load(f).items()}


def interrupt(monkeypatch, at_step, **parameters):
    take_step = training.take_step

    def until_stopped(state, x, y):
        if state.steps == at_step:
            raise KeyboardInterrupt
        return take_step(state, x, y)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "take_step", until_stopped)
        run("digits", **parameters)


@pytest.mark.parametrize(("method", "variant"), list(product(METHODS, VARIANTS)))
def test_every_method_resumes_with_the_same_bits(method, variant, tmp_path, monkeypatch, capsys):
    # Stopped after burn-in and between refreshes. A small rate keeps the printed rules finite.
    parameters = SMALL | {"method": method, "variant": variant, "epochs": 36}
    parameters |= {"lr": 1e-9} if variant == "printed" else {}
    whole = run("digits", out=tmp_path / "whole", **parameters)
    interrupt(monkeypatch, 94, out=tmp_path / "broken", **parameters)
    resumed = run("digits", out=tmp_path / "broken", **parameters)
    assert "Resuming after epoch 31." in capsys.readouterr().out
    assert arrays(resumed.folder) == arrays(whole.folder) != {}
    assert resumed.record["ensemble"] == whole.record["ensemble"]
    assert not list(resumed.folder.glob("*.pt"))


def test_a_killed_process_resumes_with_the_same_bits(tmp_path):
    code = "from ngld_nb.studies.eksgld import run; run('digits', device='cpu', out='.')"
    seen = None
    for _ in range(2):
        with running(code, tmp_path) as process:
            while process.is_alive():
                stamps = [path.stat().st_mtime_ns for path in tmp_path.glob("*/checkpoint-cpu.pt")]
                if stamps and stamps != seen:
                    break
                time.sleep(0.005)
            time.sleep(0.1)
        seen = [path.stat().st_mtime_ns for path in tmp_path.glob("*/checkpoint-cpu.pt")]
        assert seen and not list(tmp_path.glob("*/result.json"))
    resumed, whole = (
        run("digits", device="cpu", out=out) for out in (tmp_path, tmp_path / "whole")
    )
    assert arrays(resumed.folder) == arrays(whole.folder)


def test_a_resumed_run_keeps_its_thread_count(tmp_path, monkeypatch):
    threads = torch.get_num_threads()
    with runner.repeatable(threads + 1):
        interrupt(monkeypatch, 4, epochs=2, out=tmp_path, **SMALL)
    record = run("digits", epochs=2, out=tmp_path, **SMALL).record
    assert record["provenance"]["hardware"]["threads"] == threads + 1 == torch.get_num_threads() + 1


@pytest.mark.parametrize(("variant", "reported"), [("released", "last"), ("printed", "ensemble")])
def test_what_is_stored(variant, reported, tmp_path):
    """The ensemble is the mean of the epochs' checkpoints, which shorter runs give us."""
    parameters = {"method": "asgld", "variant": variant, "out": tmp_path} | SMALL
    results = [run("digits", epochs=epochs, **parameters) for epochs in (1, 2, 3)]
    stored = [np.load(result.folder / "predictions.npz") for result in results]
    final, record = stored[-1], json.loads((results[-1].folder / "result.json").read_text())
    np.testing.assert_allclose(
        final["ensemble_probs"], np.mean([s["last_probs"] for s in stored], 0)
    )
    np.testing.assert_array_equal(final["probs"], final[f"{reported}_probs"])

    model, test = make_model("digitnet"), digits().test.first(40)
    weights = dict(np.load(results[-1].folder / "weights.npz"))
    assert weights.pop("format_version") == final["format_version"] == record["format_version"] == 1
    model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    np.testing.assert_allclose(
        predict(model, test.normalise(test.pixels)), final["last_probs"], atol=1e-6
    )

    row = pd.read_csv(tmp_path / "summary.csv").set_index("epochs").loc[3]
    assert (row.method, row.variant, row.status) == ("asgld", variant, "finished")
    assert row.nll == pytest.approx(metrics.nll(final["probs"], final["labels"]))
    assert record["changes"] == {"epochs": 3, "train_size": 250, "test_size": 40}
    assert (
        record["provenance"]["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    )


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[content.rindex(b"1")] ^= 2  # in JSON a 1 becomes a 3, and it still parses
    path.write_bytes(content)


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:500]),
    "replaced": lambda path: path.write_bytes(b"[1, 2]"),
    "flipped": flip_a_byte,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["result.json", "predictions.npz", "weights.npz"])
def test_a_damaged_result_is_named_and_recomputed(name, damage, tmp_path, capsys):
    folder = run("digits", epochs=1, out=tmp_path, **SMALL).folder
    good = arrays(folder)
    DAMAGE[damage](folder / name)
    run("digits", epochs=1, out=tmp_path, **SMALL)
    assert f"{folder / name} is damaged" in capsys.readouterr().out
    assert arrays(folder) == good and Store(tmp_path).load(folder.name)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("damage", ["emptied", "truncated", "pickle"])
def test_a_damaged_checkpoint_is_named_and_runs_no_code(damage, tmp_path, monkeypatch, capsys):
    interrupt(monkeypatch, 4, epochs=2, out=tmp_path, **SMALL)
    (checkpoint,) = tmp_path.glob("*/checkpoint-cpu.pt")
    DAMAGE.get(damage, lambda path: torch.save(Trap(tmp_path / "ran"), path))(checkpoint)
    assert len(run("digits", epochs=2, out=tmp_path, **SMALL).record["history"]) == 2
    assert f"{checkpoint} is damaged" in capsys.readouterr().out
    assert not (tmp_path / "ran").exists()


def test_another_runs_files_are_not_taken_for_this_ones(tmp_path, monkeypatch, capsys):
    whole = run("digits", epochs=2, out=tmp_path / "whole", **SMALL).folder
    interrupt(monkeypatch, 4, epochs=2, seed=1, out=tmp_path / "other", **SMALL)
    other = run("digits", epochs=1, out=tmp_path / "other", **SMALL).folder
    mixed = shutil.copytree(other, tmp_path / whole.name)
    shutil.copy(*tmp_path.glob("other/*/*.pt"), mixed)
    run("digits", epochs=2, out=tmp_path, **SMALL)
    printed = capsys.readouterr().out
    assert "another configuration's result" in printed and "belongs to another run" in printed
    assert arrays(mixed) == arrays(whole)


def test_a_newer_format_is_left_alone(tmp_path):
    path = run("digits", epochs=1, out=tmp_path, **SMALL).folder / "result.json"
    path.write_text(newer := json.dumps({"format_version": 99}))
    with pytest.raises(NewerFormat, match="Upgrade"):
        run("digits", epochs=1, out=tmp_path, **SMALL)
    assert path.read_text() == newer


def test_a_claimed_run_is_waited_for(tmp_path, capsys):
    name = run("digits", epochs=1, out=tmp_path, **SMALL).folder.name
    with ThreadPoolExecutor(1) as pool:
        with Store(tmp_path).claim(name):
            second = pool.submit(run, "digits", epochs=1, out=tmp_path, **SMALL)
            while "waiting for it" not in capsys.readouterr().out:
                assert not second.done()
                time.sleep(0.01)
        assert second.result().folder.name == name


def test_a_sweep_records_divergence_and_goes_on(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    settings = tmp_path / "settings.ini"
    settings.write_text(
        "[mine.wild]\ndataset = digits\nmethod = sgd\nlr = 1e6\n"
        "[mine.tame]\ndataset = digits\nepochs = 1\nseed = 0, 1\n"
    )
    wild, *tame = sweep("mine", settings=settings)
    assert wild.record["divergence"]["step"] > 1 and not wild.record["metrics"]
    assert tame[0].record["metrics"]["nll"] != tame[1].record["metrics"]["nll"]
    summary = pd.read_csv(tmp_path / "results/summary.csv")
    assert sorted(summary.status) == ["diverged", "finished", "finished"]
    assert sweep("mine", settings=settings) == [wild, *tame]
    assert "3 of 3 runs are already done" in capsys.readouterr().out


def test_a_sweep_checks_every_grid_before_training(tmp_path):
    settings = tmp_path / "settings.ini"
    settings.write_text("[mine.a]\ndataset = digits\n[mine.b]\ndataset = digits\nmethod = adam")
    with pytest.raises(ValueError, match=r"In \[mine.b\]: Unknown method 'adam'"):
        sweep("mine", settings=settings)
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"method": "adam"}, "Choose from: sgd, sgld, psgld, asgld, ksgld, eksgld"),
        ({"variant": "fixed"}, "Choose from: released, printed, corrected"),
        ({"model": "lenet5"}, "Choose from: digitnet"),
        ({"epoch": 3}, "Unknown parameter 'epoch'. Choose from: model, method"),
        ({"epochs": 0}, "epochs must be"),
        ({"epochs": 1e12}, "epochs must be at most"),
        ({"lr": -1}, "lr must be"),
        ({"lr": "nan"}, "lr must be"),
        ({"seed": "one"}, "seed must be"),
        ({"train_size": 5000}, "at most 1,200"),
        ({"temperature": 1}, "has no temperature"),
        ({"variant": "corrected", "temperature": -1}, "temperature must be"),
        ({"device": "gpu"}, "Choose from: auto, cpu, cuda"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"data": __file__}, "must be a folder"),
    ],
    ids=str,
)
def test_bad_parameters_fail_before_anything_is_written(bad, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run("digits", out=tmp_path, **bad)
    assert not list(tmp_path.iterdir())


def test_format_1_still_opens(tmp_path, capsys):
    """The sample holds a finished run, a diverged one, and one stopped after its first epoch."""
    store = Store(shutil.copytree(ROOT / "tests/formats/v1", tmp_path / "store"))
    records, faults = store.scan()
    assert not faults
    assert sorted(store.load(name)["status"] for name in records) == ["diverged", "finished"]
    (path,) = store.root.glob("*/predictions.npz")
    stored = np.load(path)
    nll = metrics.nll(stored["probs"], stored["labels"])
    assert nll == pytest.approx(records[path.parent.name]["metrics"]["nll"])
    assert f"{nll:.3f}" in write_report(store.root).tables[2].markup

    result = run("digits", variant="corrected", epochs=2, out=store.root, **SMALL)
    assert "Resuming after epoch 1." in capsys.readouterr().out
    assert result.record["status"] == "finished"
