"""The README, the guide for contributors, the reading order and the notebooks for Colab."""

import re
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
import torch
import yaml
from conftest import ROOT
from nbdev.export import nb_export
from test_layout import PUBLIC

import ngld_nb
from tools import pages
from tools.colab import Home, standalone, stands_alone
from tools.links import notebooks, on_site, relink
from tools.site import MARKDOWN

GITHUB = Home("https://github.com/owner/name.git", "abc123", "https://example.org/name/")


def python_blocks(path):
    return re.findall(r"```python\n(.*?)```", (ROOT / path).read_text(), flags=re.DOTALL)


def test_the_readmes_example_has_ten_lines_and_is_the_one_that_is_run():
    (example,) = python_blocks("README.md")
    assert len([line for line in example.splitlines() if line]) <= 10
    cells = nbformat.read(ROOT / "nbs/index.ipynb", 4).cells  # test_component runs it
    assert [cell.source for cell in cells if cell.cell_type == "code"] == [example.strip()]


def test_the_contributors_sampler_works(tmp_path, monkeypatch):
    """Its two notebooks are exported apart, so each must have its own directives and imports."""
    cells = python_blocks("CONTRIBUTING.md")
    for part, sources in [("preconditioners", cells[:3]), ("optim", cells[3:])]:
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
        nbformat.write(notebook, tmp_path / f"{part}.ipynb")
        nb_export(tmp_path / f"{part}.ipynb", tmp_path / "ngld_nb")
        package = import_module(f"ngld_nb.{part}")
        monkeypatch.setattr(
            package, "__path__", [str(tmp_path / "ngld_nb" / part), *package.__path__]
        )
    namespace = {"AdaSGLD": import_module("ngld_nb.optim.adagrad").AdaSGLD, "nn": torch.nn}
    exec(cells[-1], namespace)
    assert namespace["variance"](0.5) == pytest.approx(0.5, rel=namespace["tolerance"])


def test_the_reading_order_has_every_page_once():
    listed = re.findall(r"[\w/]+\.(?:ipynb|md)", (ROOT / "nbs/_quarto.yml").read_text())
    assert sorted(listed) == sorted(map(on_site, [*notebooks(), *MARKDOWN, "reference.md"]))


@pytest.mark.parametrize("path", ["README.md", *MARKDOWN])
def test_links_resolve(path):
    targets = []
    relink((ROOT / path).read_text(), path, lambda target: targets.append(target) or target)
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []


def test_the_reference_has_every_public_name():
    text = pages.reference()
    assert "### `Posterior.predict`" in text and "- `num_data`: N," in text
    assert "fit(make_model, data, *, likelihood='categorical'," in text
    names = {name for names in PUBLIC.values() for name in names.split()}
    assert names <= set(re.findall(r"^### `(\w+)`", text, flags=re.MULTILINE))
    assert "mutual_information" in text and "GaussianPrediction.interval(level=0.95)" in text
    assert "#### `GaussianPrediction.std`" in text and "ClassPrediction.of" not in text


def test_the_citation_names_this_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == ngld_nb.__version__


@pytest.mark.parametrize("path", list(filter(stands_alone, notebooks())))
def test_a_published_notebook_needs_nothing_beside_it(path):
    for home in (GITHUB, Home("file:///some/folder", "main")):
        notebook = standalone(path, home)
        nbformat.validate(notebook)
        first = next(cell for cell in notebook.cells if cell.cell_type == "code")
        assert first.source.endswith(f' "git+{home.repository}@{home.ref}"')
        assert ('"blackjax>=' in first.source) == ("run_speed" in str(path))
        text = "\n".join(cell.source for cell in notebook.cells)
        assert not re.search(r"\]\((?!https://)|^#\||skip_exec", text, flags=re.MULTILINE)
        tagged = [cell for cell in notebook.cells if cell.metadata.get("tags") == ["parameters"]]
        assert len(tagged) == ("run_" in path)


def test_only_notebooks_that_use_a_gpu_ask_for_one():
    published = filter(stands_alone, notebooks())
    asking = {Path(p).stem for p in published if "accelerator" in standalone(p, GITHUB).metadata}
    runs = {f"run_{name}" for name in ("all", "cifar", "digits", "mnist", "tuning")}
    assert asking == runs | {"classifier", "regression"}


def test_addresses_come_from_the_repository():
    path = "nbs/tutorials/regression.ipynb"
    assert GITHUB.colab_link(path) == (
        "https://colab.research.google.com/github/owner/name/blob/gh-pages/"
        "notebooks/tutorials/regression.ipynb"
    )
    assert "(https://example.org/name/papers/uci/index.html)" in str(standalone(path, GITHUB))
    assert Home("file:///some/folder", "main").colab_link(path) is None
    urls, refs = ["owner/name", 'https://a/"b'], ["$x", "HEAD"]
    for repository, ref in [(url, "main") for url in urls] + [("file:///a", ref) for ref in refs]:
        with pytest.raises(ValueError, match="must be"):
            Home(repository, ref)
