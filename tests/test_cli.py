"""The command in awkward places, and when it is stopped."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import AsyncMock, call

import nbformat
import psutil
import pytest
from conftest import ROOT, tool
from jupyter_client.provisioning import LocalProvisioner

from ngld_nb.runs import notebooks, progress
from ngld_nb.runs.page import write_page


def test_any_path_and_a_rival_kernel(tmp_path, monkeypatch):
    rival = {"argv": ["false", "{connection_file}"], "display_name": "", "language": "python"}
    (tmp_path / "kernels/python3").mkdir(parents=True)
    (tmp_path / "kernels/python3/kernel.json").write_text(json.dumps(rival))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    assets = tmp_path / "{installed}"
    assets.symlink_to(notebooks.ASSETS)
    monkeypatch.setattr(notebooks, "ASSETS", assets)
    store = tmp_path / "{out} } [é] $HOME 100% \\n 'a\""
    store.mkdir()
    assert write_page(store, ["eksgld"], to=None, note="") == store / "report.html"
    assert (store / "notebooks/report_eksgld.ipynb").exists()
    assert (store / "eksgld/claims.csv").exists()


def test_a_kernel_that_has_finished_is_not_interrupted(tmp_path, monkeypatch):
    """If it were still tidying up, it would log a Ctrl-C that nobody pressed."""
    send_signal = AsyncMock()
    monkeypatch.setattr(LocalProvisioner, "send_signal", send_signal)
    monkeypatch.setattr(notebooks, "ASSETS", tmp_path)
    (tmp_path / "nbs").mkdir()
    notebook = nbformat.read(ROOT / "nbs/run_all.ipynb", as_version=4)
    notebook.cells = [nbformat.v4.new_code_cell("out = None", metadata={"tags": ["parameters"]})]
    nbformat.write(notebook, tmp_path / "nbs/short.ipynb")
    notebooks.execute(["short"], tmp_path)
    assert call(signal.SIGINT) not in send_signal.call_args_list


def heed_ctrl_c():
    """A shell's background job ignores it, and so would the job's children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def training(folder):
    """The command, its kernel and the kernel's workers, once a long run has begun."""
    (folder / "long.ini").write_text("[quick.runs]\ndataset = digits\nepochs = 9000\nseed = 0, 1")
    command = [Path(sys.executable).with_name("ngld-nb"), "reproduce", "--settings=long.ini"]
    with subprocess.Popen(
        command, cwd=folder, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
    ) as process:
        try:
            while not list(folder.glob("results/digits-*")):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            yield process, psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()


def test_ctrl_c_ends_the_work_without_a_traceback(tmp_path):
    with training(tmp_path) as (process, _):
        process.send_signal(signal.SIGINT)
        _, printed = process.communicate(timeout=120)  # a surviving worker would hold the pipe
    assert process.returncode == 130 and "Interrupted" in printed and "Traceback" not in printed


def test_a_dead_kernel_is_named_without_a_traceback(tmp_path):
    with training(tmp_path) as (process, (kernel, *_)):
        kernel.kill()
        _, printed = process.communicate(timeout=120)
    assert process.returncode == 1 and "Traceback" not in printed
    assert "The kernel of run_all.ipynb stopped" in printed


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's /dev/full")
def test_a_full_disk_is_named_with_its_file(tmp_path):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks/run_all.ipynb").symlink_to("/dev/full")
    status, output = tool("ngld-nb", "reproduce", "--out", tmp_path)
    assert status == 1 and "Traceback" not in output
    assert str(tmp_path / "notebooks/run_all.ipynb") in output and "No space left" in output


def test_the_command_starts_before_its_slow_imports():
    """Ctrl-C during an import that precedes `main` would show a traceback."""
    code = "import sys, ngld_nb.cli; assert not {'torch', 'papermill'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_progress_is_echoed_when_asked_and_only_then(tmp_path, monkeypatch, capsys):
    with (tmp_path / "terminal").open("w") as terminal, monkeypatch.context() as patch:
        patch.setattr(progress, "_TERMINALS", set())
        patch.setattr(sys, "stderr", terminal)
        progress.say("one")
        progress.echo_to_terminal()
        progress.echo_to_terminal()  # a cell may be run twice
        progress.say("two")
    assert capsys.readouterr().out == "one\ntwo\n"
    assert (tmp_path / "terminal").read_text() == "two\n"
