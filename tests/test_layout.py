"""The public names, and the direction of imports."""

import ast
import importlib
import pkgutil
from importlib.util import resolve_name

import pytest
from conftest import ROOT

import ngld_nb

PUBLIC = {
    "optim": "SGLD PSGLD KSGLD EKSGLD SGHMC SGNHT ASGLD Cyclical Diverged",
    "posterior": "Batch Posterior compare fit",
    "estimators": "BayesianMLPRegressor BayesianMLPClassifier",
    "metrics": "accuracy nll brier auc_mu ece mce oe sce ace tace entropy ood_auroc "
    "risk_coverage aurc coverage q2 mmd mmd_thin ksd stein_thin",
    "chains": "MLPRegression sample",
    "studies.bnn": "run sweep run_figure write_report",
    "plots": "reliability_diagram plot_comparison",
    "studies.eksgld": "make_model make_optimizer run sweep run_figure run_table write_report",
}
ORDER = [
    "checks",
    "files",
    "langevin",
    "preconditioners",
    "metrics",
    "target",
    "optim",
    "methods",
    "chains",
    "compiled",
    "posterior",
    "estimators",
    "runs",
    "plots",
    "studies",
    "cli",
]


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names(name):
    module = importlib.import_module(f"ngld_nb.{name}")
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(callable(getattr(module, member)) for member in module.__all__)


def test_top_level_names():
    assert ngld_nb.__all__ == PUBLIC["posterior"].split()
    assert (ngld_nb.Posterior, ngld_nb.fit) == (ngld_nb.posterior.Posterior, ngld_nb.posterior.fit)
    assert not hasattr(ngld_nb, "SGLD") and "fit" in dir(ngld_nb)


def test_every_part_has_its_place():
    modules = {module.name for module in pkgutil.iter_modules(ngld_nb.__path__)}
    assert {name for name in modules if not name.startswith("_")} == set(ORDER)


def parts_imported(node, package):
    if isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        names = [f"{module}.{alias.name}" for alias in node.names]
    else:
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
    parts = {name.split(".")[1] for name in names if name.startswith("ngld_nb.")}
    return {"posterior" if part in ngld_nb.__all__ else part for part in parts}


@pytest.mark.parametrize(
    "line", ["import ngld_nb.posterior", "from ngld_nb import fit", "from ..posterior import fit"]
)
def test_every_form_of_import_is_seen(line):
    assert parts_imported(ast.parse(line).body[0], "ngld_nb.target") == {"posterior"}


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_earlier_parts(part):
    files = [*ROOT.glob(f"ngld_nb/{part}.py"), *ROOT.glob(f"ngld_nb/{part}/**/*.py")]
    assert files
    for file in files:
        package = ".".join(file.relative_to(ROOT).parts[:-1])
        for node in ast.walk(ast.parse(file.read_text())):
            assert not parts_imported(node, package) & set(ORDER[ORDER.index(part) + 1 :]), file


def test_diverged_is_still_where_the_first_release_had_it():
    from ngld_nb.optim import Diverged, sampler

    assert sampler.Diverged is Diverged
