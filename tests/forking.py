"""A new process for a notebook, forked from one that has only imported the slow libraries."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from conftest import ROOT
from execnb.shell import CaptureShell
from papermill.cli import papermill

SLOW = """
arviz_stats.base fastcore.test matplotlib.pyplot nbconvert nbdev.test numba pandas papermill.cli
scipy.signal seaborn sklearn.datasets sklearn.ensemble sklearn.gaussian_process torchvision
"""
FRESH = multiprocessing.get_context("forkserver")
FRESH.set_forkserver_preload(SLOW.split())


def _adopt(environment):
    os.environ.clear()  # the server has that of whichever test started it
    os.environ.update(environment)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, FRESH, _adopt, (dict(os.environ),)) as process:
        return process.submit(function, *arguments).result()


def _execute(notebook, folder, flags):
    os.chdir(folder)
    source = str(ROOT / f"nbs/{notebook}.ipynb")
    papermill.main([source, "out.ipynb", "--prepare-only", *flags], standalone_mode=False)
    CaptureShell().execute("out.ipynb", dest="out.ipynb", exc_stop=True)


def as_flags(parameters):
    return [str(word) for pair in parameters.items() for word in ("-p", *pair)]


def execute(notebook, folder, /, **parameters):
    """Write `folder/out.ipynb` as the command `papermill` does, but without starting a kernel."""
    in_new_process(_execute, notebook, folder, as_flags(parameters))
