import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

# The slow imports are within functions, since the process that only hands out tests loads this too.

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "reference"
PHONE = {"width": 390, "height": 844}
WIDE = {"width": 1440, "height": 900}


def python_path(*folders):
    """A PYTHONPATH for the processes that tests start."""
    return os.pathsep.join(map(str, [*folders, ROOT / "tests" / "startup"]))


os.environ["PYTHONPATH"] = python_path(*filter(None, [os.environ.get("PYTHONPATH")]))


def tool(name, *arguments, cwd=ROOT):
    """Run a command of this environment, and return its exit status and all that it printed."""
    command = [Path(sys.executable).with_name(name), *map(str, arguments)]
    # ipykernel treats its terminal differently when it sees that pytest is running.
    env = {key: value for key, value in os.environ.items() if key != "PYTEST_CURRENT_TEST"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@contextmanager
def one_core():
    """Within it, a study makes its calls in its own process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOKY_MAX_CPU_COUNT", "1")
        yield


def data_root(dataset):
    from ngld_nb.runs.settings import Settings
    from ngld_nb.studies.eksgld.sources import SOURCES

    root = Settings.read().path("data")
    if not all(source.is_ready(root) for source in SOURCES[dataset]):
        pytest.skip(f"{dataset} and its OOD set are not under the data root; set NGLD_DATA")
    return root


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    found = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    assert found, "These checks need chromium or google-chrome on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)
