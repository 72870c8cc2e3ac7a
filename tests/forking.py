"""New processes, forked from one that has done nothing but the slow imports."""

import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from unittest.mock import patch

import nbdev.test
from conftest import ROOT
from execnb.shell import CaptureShell
from papermill.cli import papermill

SLOW = """
arviz_stats.base distributed fastcore.test matplotlib.pyplot nbconvert nbdev.test papermill.cli
scipy.signal seaborn sklearn.datasets sklearn.ensemble sklearn.gaussian_process torchvision
ngld_nb.compiled.target ngld_nb.estimators ngld_nb.optim ngld_nb.posterior ngld_nb.studies.presets
"""
FRESH = multiprocessing.get_context("forkserver")
FRESH.set_forkserver_preload(SLOW.split())


def _adopt(environment):
    os.environ.clear()  # the server has that of whichever test started it
    os.environ.update(environment)


def _call(function, *arguments):
    with ProcessPoolExecutor(1, FRESH, _adopt, (dict(os.environ),)) as process:
        return process.submit(function, *arguments).result()


def _run(code, folder, environment):
    _adopt(environment)
    os.chdir(folder)
    with open(f"{os.getpid()}.log", "w") as log, redirect_stdout(log):
        exec(code, {})


@contextmanager
def running(code, folder):
    """A process that runs `code` in `folder`, and prints to `<pid>.log`. It ends with the block."""
    process = FRESH.Process(target=_run, args=(code, folder, dict(os.environ)))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@contextmanager
def _strictly():
    """A figure or a table that cannot be shown fails no cell: IPython only prints the error."""
    errors = []

    def note(*_, **__):
        errors.append(traceback.format_exc())

    with patch.object(CaptureShell, "showtraceback", note):
        yield
    assert not errors, errors[0]


@_strictly()
def _check(notebook):
    passed, _ = nbdev.test.test_nb(notebook)
    assert passed


def check(notebook):
    """Run a component notebook as nbdev does."""
    _call(_check, notebook)


@_strictly()
def _execute(notebook, folder, flags):
    os.chdir(folder)
    source = str(ROOT / "nbs" / f"{notebook}.ipynb")
    papermill.main([source, "out.ipynb", "--prepare-only", *flags], standalone_mode=False)
    CaptureShell().execute("out.ipynb", dest="out.ipynb", exc_stop=True)


def as_flags(parameters):
    return [str(word) for pair in parameters.items() for word in ("-p", *pair)]


def execute(notebook, folder, /, **parameters):
    """Write `folder/out.ipynb` as the command `papermill` does, but without starting a kernel."""
    _call(_execute, notebook, folder, as_flags(parameters))
