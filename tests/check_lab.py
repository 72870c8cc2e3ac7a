"""`make lab`, in headless Chromium. `make check-docs` runs these."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from conftest import ROOT, WIDE
from playwright.sync_api import expect

NOTEBOOKS = ["nbs/langevin/schedules.ipynb", "nbs/run_digits.ipynb"]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A server on a copy of some notebooks: that copy's folder, and the server's details."""
    root, home = tmp_path_factory.mktemp("book"), tmp_path_factory.mktemp("jupyter")
    for path in NOTEBOOKS:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, root / path)
    names = "JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR"
    command = [sys.executable, "-m", "tools.lab", f"--notebook-dir={root}", "--no-browser"]
    command += ["--ip=127.0.0.1", "--allow-root", "--LabApp.news_url=None"]
    command += ["--LabApp.extension_manager=readonly", "--LabApp.expose_app_in_browser=True"]
    env = os.environ | dict.fromkeys(names, str(home))
    with subprocess.Popen(command, cwd=ROOT, env=env) as server:
        try:
            while not list(home.glob("jpserver-*-open.html")):
                assert server.poll() is None
                time.sleep(0.2)
            yield root, json.loads(next(home.glob("jpserver-*.json")).read_text())
        finally:
            server.terminate()


def opened(browser, server, path):
    tab = browser.new_page(viewport=WIDE)
    tab.goto(f"{server['url']}lab/tree/{path}?reset&token={server['token']}")
    tab.locator("#jp-main-statusbar").get_by_text("| Idle").wait_for(timeout=90_000)
    tab.wait_for_timeout(1000)  # the kernel's details arrive after its status
    return tab


def command(tab, name):
    """Wait for one of JupyterLab's commands to end. It cannot while it shows a prompt."""
    tab.evaluate("done = false")
    tab.evaluate(f"void jupyterapp.commands.execute('{name}').then(() => done = true)")
    tab.wait_for_function("done", timeout=60_000)


def save(tab):
    command(tab, "docmanager:save")
    expect(tab.locator(".jp-mod-dirty")).to_have_count(0)
    expect(tab.locator(".jp-Dialog")).to_have_count(0)


@pytest.mark.parametrize("path", NOTEBOOKS)
def test_opening_and_saving_changes_nothing(path, browser, lab):
    root, server = lab
    tab = opened(browser, server, path)
    assert tab.locator(".jp-mod-dirty").count() == 0
    for _ in range(2):
        written = (root / path).stat().st_mtime_ns
        save(tab)
        assert (root / path).stat().st_mtime_ns > written
        assert (root / path).read_text() == (ROOT / path).read_text()
    tab.close()


def test_a_figure_keeps_its_size_when_it_is_run_again(browser, lab):
    root, server = lab
    tab = opened(browser, server, NOTEBOOKS[0])
    figure = tab.locator(".jp-RenderedImage img").first
    stored = figure.evaluate("image => image.width")
    command(tab, "notebook:run-all-cells")
    expect(tab.locator(".jp-InputPrompt", has_text="[8]")).to_have_count(1, timeout=60_000)
    assert stored > 480 and figure.evaluate("image => image.width") == pytest.approx(stored, abs=5)
    save(tab)
    saved = json.loads((root / NOTEBOOKS[0]).read_text())
    assert list(saved["metadata"]) == ["kernelspec"]
    assert not any(cell.get("execution_count") for cell in saved["cells"])
