"""Notebooks run: components with nbdev, and others with papermill or in their study's tests."""

import json
import re
from contextlib import nullcontext

import nbformat
import pandas as pd
import pytest
from conftest import ROOT, data_root, tool
from forking import as_flags, check, execute
from papermill import inspect_notebook

NOTEBOOKS = sorted(
    p for p in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in p.parts
)
COMPONENTS = [path for path in NOTEBOOKS if not path.name.startswith(("run_", "report_"))]


def name_of(path):
    return str(path.relative_to(ROOT / "nbs"))


def papermill(notebook, folder, /, **parameters):
    flags = as_flags(parameters)
    return tool("papermill", ROOT / f"nbs/{notebook}.ipynb", "out.ipynb", *flags, cwd=folder)


def shown(folder, kind):
    cells = json.loads((folder / "out.ipynb").read_text())["cells"]
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    return ["".join(output[kind]) for output in outputs if kind in output]


@pytest.mark.parametrize("notebook", COMPONENTS, ids=name_of)
def test_component(notebook):
    assert "skip_exec" not in notebook.read_text() and "eval: false" not in notebook.read_text()
    check(notebook)


FAULTS = {
    "an error": "assert 1 == 2",
    "a figure": "import matplotlib.pyplot as plt\nplt.title(r'$\\nosuch$');",
    "a table": "class Table:\n    def _repr_html_(self): return 1 / 0\nTable()",
}


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_notebook_that_fails_is_noticed(fault, tmp_path):
    kernel = {"name": "python3", "language": "python", "display_name": "Python"}
    cell = nbformat.v4.new_code_cell(FAULTS.get(fault, "1 + 1"))
    notebook = nbformat.v4.new_notebook(cells=[cell], metadata={"kernelspec": kernel})
    nbformat.write(notebook, tmp_path / "one.ipynb")
    for run in lambda: check(tmp_path / "one.ipynb"), lambda: execute(tmp_path / "one", tmp_path):
        with pytest.raises(AssertionError) if fault else nullcontext():
            run()


def test_links_between_notebooks_resolve():
    links = [
        (notebook, target)
        for notebook in NOTEBOOKS
        for target in re.findall(r"\]\(([^):]+\.ipynb)\)", notebook.read_text())
    ]
    assert len(links) > 50
    assert [link for link in links if not (link[0].parent / link[1]).exists()] == []


def test_run_digits(tmp_path):
    status, output = papermill("run_digits", tmp_path, Method="KSGLD", lr="3e-2", Out="my store")
    assert status == 0, output
    assert re.search(
        r"left\] epoch 30/30 done", output
    )  # on the terminal, not only in the notebook
    (row,) = pd.read_csv(tmp_path / "my store/summary.csv").itertuples()
    assert (row.method, row.lr) == ("ksgld", 0.03) and row.accuracy > 0.9
    assert len(shown(tmp_path, "image/png")) == 1
    assert f"{100 * row.accuracy:.2f}" in shown(tmp_path, "text/html")[0]


def test_a_diverged_run_is_shown_as_such(tmp_path):
    execute("run_digits", tmp_path, method="ksgld", variant="printed", out="store")
    assert "diverged at step" in shown(tmp_path, "text/html")[0]


@pytest.mark.parametrize(
    ("notebook", "dataset", "published"),
    [("run_cifar", "cifar10", "57.72"), ("run_mnist", "mnist", "99.05")],
)
def test_a_run_on_real_data_shows_the_published_row(notebook, dataset, published, tmp_path):
    short = {"method": "sgd", "epochs": 1, "train_size": 400, "test_size": 50}
    execute(notebook, tmp_path, data=data_root(dataset), out="store", **short)
    table = shown(tmp_path, "text/html")[0]
    assert published in table and "reduced" in table


def start(notebook, edit=lambda cell: cell, injected=""):
    """Run a notebook's first two cells as IPython would, with `injected` between them."""
    cells = [c for c in nbformat.read(notebook, 4).cells if c.cell_type == "code"]
    assert cells[0].metadata.tags == ["parameters"]
    namespace = {"_ih": []}
    for source in edit(cells[0].source), injected, cells[1].source.replace("\necho_to", "\n# "):
        namespace["_ih"].append(source)
        exec(source, namespace)
    return namespace


@pytest.mark.parametrize("notebook", [p for p in NOTEBOOKS if p not in COMPONENTS], ids=name_of)
def test_a_misspelt_parameter_stops_the_notebook(notebook):
    assert start(notebook, injected="OUT = 'store'")["out"] == "store"
    for mistake in [
        {"injected": "outt = 'store'"},
        {"edit": lambda cell: re.sub("(?m)^out =", "outt =", cell)},
        {"edit": lambda cell: f"{cell}\noutt = ['store']"},
    ]:
        with pytest.raises(ValueError, match="Unknown parameter 'outt'.* Did you mean 'out'"):
            start(notebook, **mistake)
    with pytest.raises(ValueError, match="Unknown parameter") as error:
        start(notebook, injected="zzz = 1")
    offered = re.search(r"Choose from: (.*)\.$", str(error.value))[1].split(", ")
    assert offered == list(inspect_notebook(notebook))


def test_papermill_stops_at_an_unknown_parameter(tmp_path):
    status, output = papermill("run_digits", tmp_path, out="store", metod="sgd")
    assert status != 0 and "Did you mean 'method'?" in output
    assert not (tmp_path / "store").exists()


def test_reproduce(tmp_path):
    (tmp_path / "mine.ini").write_text(
        "[tiny]\ndescription = <i>Only</i> a test\n"
        "[tiny.runs]\ndataset = digits\nepochs = 2\nmethod = ksgld\nvariant = released, printed\n"
        "[tiny.fits]\nstudy = bnn\nmethod = la-kfac\nmap_epochs = 100\nsamples = 10"
    )
    command = "ngld-nb", "reproduce", "--settings", "mine.ini", "--preset", "TINY", "--out", "store"
    status, output = tool(*command, "--device", "tpu", cwd=tmp_path)
    assert status == 1 and "Unknown device 'tpu'" in output and "Traceback" not in output

    status, output = tool(*command, cwd=tmp_path)
    assert status == 0 and "without encryption" not in output, output
    page = (tmp_path / "store/report.html").read_text()
    assert "Warning" not in page
    assert "&lt;i&gt;Only&lt;/i&gt; a test" in page and "diverged at step" in page
    assert page.count('src="data:image/png') == 5 + 12 + 1  # the last shows the intervals
    assert not re.search('(src|href)="(https?:)?//', page)


def test_run_regression(tmp_path):
    short = {"iterations": 2000, "samples": 50, "map_epochs": 500, "datasets": 1}
    execute("run_regression", tmp_path, method="SGLD-CV", out="store", **short)
    (row,) = pd.read_csv(tmp_path / "store/summary.csv").itertuples()
    assert row.method == "sgld-cv" and row.q2 > 0.95
    assert (
        len(shown(tmp_path, "image/png")) == 1
        and f"{row.q2:.4f}" in shown(tmp_path, "text/html")[0]
    )


def test_run_uci(tmp_path):
    rows = "".join(f"{i},{i % 7},{2 * i + i % 3}\r\n" for i in range(60))
    (tmp_path / "<b>.CSV").write_text(f"a,b,y\r\n{rows},,\r\n", encoding="utf-8-sig")
    execute("run_uci", tmp_path, folder=".", splits=1, steps=400, out="store")
    (row,) = pd.read_csv(tmp_path / "store/uci/summary.csv").itertuples()
    assert row.rmse < 5 and len(shown(tmp_path, "image/png")) == 1
    assert "&lt;b&gt;" in shown(tmp_path, "text/html")[0]


def test_run_beyond(tmp_path):
    execute("run_beyond", tmp_path, works="Graph", seeds=1, steps=200, out="a")
    (record,) = (json.loads(path.read_text()) for path in tmp_path.glob("a/beyond/*/result.json"))
    assert len(record["rows"]) == 6 and all(row["rmse"] < 0.4 for row in record["rows"])
    assert "laplace" in shown(tmp_path, "text/html")[0]


def test_run_verdict(tmp_path):
    """At 400 steps a chain has 30 draws, which is enough to see it creep."""
    execute("run_verdict", tmp_path, tables="Iris", steps=400, out="store")
    runs = pd.read_csv(tmp_path / "store/verdict/runs.csv")
    assert set(runs.table) == {"iris"} and runs.kind.value_counts().tolist() == [2] * 8
    assert not runs.usable[runs.kind.isin(["stuck", "creeping", "one frozen", "shuffled"])].any()
    assert "Passed, bad" in shown(tmp_path, "text/html")[0]


@pytest.mark.parametrize("name", ["classifier", "regression", "trained", "comparing", "graph"])
def test_a_tutorial_needs_at_most_ten_lines_of_the_library(name):
    cells = json.loads((ROOT / f"nbs/tutorials/{name}.ipynb").read_text())["cells"]
    lines = [line for cell in cells if cell["cell_type"] == "code" for line in cell["source"]]
    functions = "Posterior|EKSGLD|fit|Batch|compare|plot_comparison"
    methods = "attach|predict|report|interval|diagnose|conformal|risk_coverage"
    calls = rf"ngld_nb|\b({functions})\(|\.({methods})\("
    assert 4 <= sum(bool(re.search(calls, line)) for line in lines) <= 10
