"""The last commit, installed outside the checkout. `make check-package` runs these."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import distributions

import nbformat
import pytest
from conftest import ROOT

from tools.colab import Home, standalone

HEAD = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()


def call(*command, cwd):
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTEST_CURRENT_TEST")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def installed(folder):
    package = next(folder.glob("env/lib/*/site-packages")) / "ngld_nb"
    files = (f for f in package.rglob("*") if f.is_file() and "__pycache__" not in f.parts)
    return {str(file.relative_to(package)): file.read_bytes() for file in files}


def lend_torch(site_packages):
    """Link this environment's PyTorch, which is gigabytes. pip must find all else by itself."""
    for package in distributions():
        if re.fullmatch(r"torch|torchvision|triton|(nvidia|cuda)[-_].*", package.name):
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site_packages / name).exists():
                    (site_packages / name).symlink_to(package.locate_file(name))


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call("git", "clone", ROOT, "clone", cwd=folder)
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone", cwd=folder)
    shutil.rmtree(folder / "clone")
    call(sys.executable, "-m", "venv", "env", cwd=folder)
    lend_torch(next(folder.glob("env/lib/*/site-packages")))
    call("env/bin/pip", "install", "--no-compile", *folder.glob("*.whl"), cwd=folder)
    yield folder
    shutil.rmtree(folder / "env")


def test_the_wheel_carries_its_assets_and_no_results(from_wheel):
    (wheel,) = from_wheel.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    patterns = "nbs/run_*", "nbs/report_*", "papers/*/published/*", "settings.ini"
    patterns += ("tests/reference/optim_*.npz",)  # for the self-check of ngld-nb run
    wanted = {str(f.relative_to(ROOT)) for pattern in patterns for f in ROOT.glob(pattern)}
    assert {n.removeprefix("ngld_nb/assets/") for n in names if "/assets/" in n} == wanted
    assert "ngld_nb/py.typed" in names and any(name.endswith("/LICENSE") for name in names)


def test_the_quick_preset_writes_its_report(from_wheel):
    printed = call("env/bin/ngld-nb", "reproduce", "--preset", "quick", cwd=from_wheel)
    assert "Compiling the samplers" in printed and "Drawing the tables" in printed
    page = (from_wheel / "results/report.html").read_text()
    assert page.count('src="data:image/png') >= 5 + 12 and "65.30" in page
    assert len(list(from_wheel.glob("results/*/claims.csv"))) == 2


def test_published_notebooks_install_the_same_package_from_git_and_run(from_wheel):
    folder, files = from_wheel, installed(from_wheel)
    call("env/bin/pip", "uninstall", "--yes", "ngld_nb", cwd=folder)
    assert "__init__.py" in files.keys() - installed(folder).keys()
    for path in ("nbs/run_digits.ipynb", "nbs/tutorials/regression.ipynb"):
        nbformat.write(standalone(path, Home(ROOT.as_uri(), HEAD)), folder / "alone.ipynb")
        call("env/bin/papermill", "alone.ipynb", "out.ipynb", cwd=folder)
        assert "image/png" in (folder / "out.ipynb").read_text()
    assert installed(folder) == files

    (folder / "results/report.html").unlink(missing_ok=True)
    printed = call("env/bin/ngld-nb", "reproduce", "--preset", "quick", cwd=folder)
    assert (folder / "results/report.html").exists() and "Compiling" not in printed
