"""The README, the guide for contributors, the reading order and the notebooks for Colab."""

import re
import sys
import tarfile
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
import torch
import yaml
from conftest import ROOT
from nbdev.export import nb_export

import ngld_nb
from ngld_nb import Posterior, fit
from tools import site
from tools.colab import Home, standalone, stands_alone
from tools.links import notebooks, on_site, relink
from tools.site import MARKDOWN

GITHUB = Home("https://github.com/owner/name.git", "abc123", "https://example.org/name/")


def python_blocks(path, section=None):
    text = (ROOT / path).read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)


@pytest.fixture
def export(tmp_path, monkeypatch):
    """A function that exports cells as a module of the package, for this test only."""
    modules = []

    def exported(module, cells):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        nbformat.write(notebook, tmp_path / f"{module}.ipynb")
        nb_export(tmp_path / f"{module}.ipynb", tmp_path / "ngld_nb")
        parts = ["ngld_nb", *module.split(".")[:-1]]
        package = import_module(".".join(parts))
        folders = [*package.__path__, str(tmp_path.joinpath(*parts))]
        monkeypatch.setattr(package, "__path__", folders)
        modules.append(f"ngld_nb.{module}")

    yield exported
    for module in modules:
        sys.modules.pop(module, None)


def test_the_readmes_example_has_ten_lines_and_is_the_one_that_is_run():
    (example,) = python_blocks("README.md")
    assert len([line for line in example.splitlines() if line]) <= 10
    cells = nbformat.read(ROOT / "nbs/index.ipynb", 4).cells  # test_component runs it
    assert [cell.source for cell in cells if cell.cell_type == "code"] == [example.strip()]


@pytest.mark.parametrize("method", ["langevin", "hmc", "map", "laplace"])
def test_the_contributors_likelihood_works_by_name(method, export, tmp_path):
    cells = python_blocks("CONTRIBUTING.md", "Adding a likelihood")
    assert len("".join(cells).splitlines()) <= 30
    exec("".join(cells), {})
    rows, scale = 400, 20.0
    x = torch.randn(2 * rows)
    y = 1000 + 100 * x + torch.distributions.Laplace(0.0, scale).sample([2 * rows])
    data, x_new, y_new = (x[:rows], y[:rows]), x[rows:], y[rows:]
    options = {"likelihood": "laplace", "method": method, "steps": 400, "progress": False}
    with pytest.raises(ValueError, match="laplace"):
        fit(lambda: torch.nn.Linear(1, 1), data, **options)

    export("target.likelihoods.laplace", cells)
    post = fit(lambda: torch.nn.Linear(1, 1), data, **options)
    prediction = post.predict(x_new)
    found = prediction.noise_std.mean() / 2**0.5  # the standard deviation is √2 s
    assert abs(found / scale - 1) < 4 / rows**0.5
    assert abs(prediction.report(y_new)["coverage"] - 0.95) < 4 * (0.95 * 0.05 / rows) ** 0.5
    post.save(tmp_path / "post.pt")
    loaded = Posterior.load(tmp_path / "post.pt", torch.nn.Linear(1, 1))
    assert loaded.likelihood == "laplace"
    assert loaded.predict(x_new).log_prob(y_new).equal(prediction.log_prob(y_new))


def test_the_contributors_sampler_works(export):
    """Its two notebooks are exported apart, so each must have its own directives and imports."""
    cells = python_blocks("CONTRIBUTING.md", "Adding a sampler")
    export("preconditioners.adagrad", cells[:3])
    export("optim.adagrad", cells[3:])
    namespace = {"AdaSGLD": import_module("ngld_nb.optim.adagrad").AdaSGLD, "nn": torch.nn}
    exec(cells[-1], namespace)
    assert namespace["variance"](0.5) == pytest.approx(0.5, rel=namespace["tolerance"])


def test_the_reading_order_has_every_page_once():
    text = (ROOT / "nbs/_quarto.yml").read_text()
    listed = re.findall(r"[\w/]+\.(?:ipynb|md)", text)
    for folder in re.findall(r"- auto: ([\w/]+)", text):
        listed += [on_site(path) for path in notebooks() if path.startswith(f"nbs/{folder}/")]
    assert sorted(listed) == sorted(map(on_site, [*notebooks(), *MARKDOWN]))


@pytest.mark.parametrize("path", ["README.md", *MARKDOWN])
def test_links_resolve(path):
    targets = []
    relink((ROOT / path).read_text(), path, lambda target: targets.append(target) or target)
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []


def cells_of(path, kind):
    return [c.source for c in nbformat.read(ROOT / path, 4).cells if c.cell_type == kind]


def chapters():
    contents = yaml.safe_load((ROOT / "nbs/_quarto.yml").read_text())["website"]["sidebar"]
    (course,) = (part for part in contents["contents"] if part.get("section") == "The course")
    return [page for part in course["contents"][1:] for page in part["contents"]]


@pytest.mark.parametrize("chapter", chapters())
def test_a_chapter_ends_with_exercises_whose_solutions_check_something(chapter):
    cells = [cell.source for cell in nbformat.read(ROOT / "nbs" / chapter, 4).cells]
    (start,) = (number for number, cell in enumerate(cells) if cell.startswith("## Exercises"))
    rest = [cell for cell in cells[start:] if not cell.startswith("## References")]
    assert len(rest) in (4, 6)
    for number, (question, solution) in enumerate(zip(rest[::2], rest[1::2], strict=True), 1):
        assert f"**{number}.**" in question
        assert "#| code-summary: Solution" in solution and "assert" in solution
    assert f"(nbs/{chapter})" in (ROOT / "README.md").read_text()


def test_the_readme_spells_out_each_acronym_at_its_first_use():
    text = re.sub(r"```.*?```|`.*?`|\]\(.*?\)", "", (ROOT / "README.md").read_text(), flags=re.S)
    names = {"CIFAR", "MNIST", "CUDA", "MIT", "EKSGLD"}  # the last is explained where it is named
    acronyms = set(re.findall(r"\b[A-Z]{3,}\b", text)) - names
    assert {"SGLD", "NLL", "HMC"} <= acronyms
    assert [a for a in acronyms if re.search(rf"(.)\b{a}\b", text)[1] != "("] == []


def test_the_front_page_links_every_run_notebook():
    readme = (ROOT / "README.md").read_text()
    runs = [path for path in notebooks() if re.match("nbs/(run|report)_", path)]
    assert len(runs) > 10 and [path for path in runs if f"({path})" not in readme] == []


@pytest.mark.parametrize(
    "path", ["nbs/index.ipynb", *(p for p in notebooks() if "tutorials/" in p)]
)
def test_a_tutorial_shows_progress_and_has_no_call_that_is_not_run(path):
    assert re.findall(r"`[\w.]+\(.*?\)`|```python", "\n".join(cells_of(path, "markdown"))) == []
    assert not re.search(r'progress"?[=:] ?False', "\n".join(cells_of(path, "code")))


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="the archive is made from a git checkout")
def test_the_site_says_how_to_get_the_code(tmp_path):
    assert 'pip install "git+https://github.com/owner/name.git@abc123"' in site.install_text(GITHUB)
    assert f'href="{site.ARCHIVE}"' in site.install_text(None)
    site._write_archive(tmp_path / site.ARCHIVE)
    with tarfile.open(tmp_path / site.ARCHIVE) as archive:
        names = archive.getnames()
    assert {"ngld_nb/pyproject.toml", "ngld_nb/ngld_nb/cli.py", "ngld_nb/Makefile"} <= set(names)
    assert not [name for name in names if ".venv" in name]


def test_figures_have_a_caption_and_a_size():
    drawn = [
        (path, cell.source, output)
        for path in notebooks()
        for cell in nbformat.read(ROOT / path, 4).cells
        for output in cell.get("outputs", [])
        if "image/png" in output.get("data", {})
    ]
    assert len(drawn) > 50
    assert [path for path, source, _ in drawn if "#| fig-cap:" not in source] == []
    widths = [output.metadata["image/png"].width for *_, output in drawn]
    assert 300 < min(widths) <= max(widths) < 1000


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
