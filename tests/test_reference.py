"""The reference has every public name, each of its arguments, and an example that stands alone."""

import inspect
import re
from importlib import import_module

import pytest
from conftest import ROOT, tool
from fastcore.nbio import read_nb
from test_layout import PUBLIC

from ngld_nb import Batch, Posterior
from tools import reference
from tools.links import relink

PAGES = {name: {"posterior": "fit"}.get(name, name.removeprefix("studies.")) for name in PUBLIC}


def sections(module):
    """By name: its text as the site shows it, and its example."""
    cells = reference.fill(list(read_nb(ROOT / f"nbs/reference/{PAGES[module]}.ipynb").cells))
    return {
        before.source.split("`")[1]: (f"{before.source}\n{after.source}", example.source)
        for before, example, after in zip(cells, cells[1:], cells[2:], strict=False)
        if example.cell_type == "code"
    }


def undescribed(thing, text):
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return [p.name for p in reference.parameters(thing) if f"`{p.name}`" not in prose]


@pytest.mark.parametrize("module", PUBLIC)
def test_every_name_has_its_arguments_and_an_example(module):
    found = sections(module)
    assert found.keys() - reference.RETURNED.keys() == set(PUBLIC[module].split())
    for name in PUBLIC[module].split():
        thing, (text, example) = getattr(import_module(f"ngld_nb.{module}"), name), found[name]
        assert re.search(rf"\b{name}\(|except {name}", example)
        own = text.split("\n### ")[0]
        for _ in range(2):  # KSGLD refers to EKSGLD, which refers to SGLD
            for other in re.findall(r"(?:arguments|are those) of `(\w+)`", own):
                own += found[other][0].split("\n### ")[0]
        assert undescribed(thing, own) == [], name
        for title, member in (reference.members(thing) if inspect.isclass(thing) else {}).items():
            if not isinstance(member, property):
                part = text.split(f"### `{title}`")[1].split("\n### ")[0]
                assert undescribed(member, part) == [], title
        targets = []
        relink(text, "nbs/reference/page.ipynb", lambda t, seen=targets: seen.append(t) or t)
        assert targets and all((ROOT / target).exists() for target in targets)


def test_no_example_needs_another(tmp_path):
    """`test_component` runs them. Here each must define every name that it uses."""
    for module in PUBLIC:
        for name, (_, example) in sections(module).items():
            (tmp_path / f"{module}-{name}.py").write_text(example)
    (tmp_path / "broken.py").write_text("fit(make_model)")
    _, output = tool(
        "ruff", "check", "--isolated", "--select=F", "--output-format=concise", tmp_path
    )
    assert set(re.findall(r"([\w.-]+)\.py:", output)) == {"broken"}


@pytest.mark.parametrize("kind", [Batch, Posterior, *reference.RETURNED.values()])
def test_every_member_is_there(kind):
    found = sections("posterior")
    text = "".join(found[base.__name__][0] for base in kind.__mro__ if base.__name__ in found)
    members = {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}
    public = [name for name in members if not name.startswith("_")]
    assert [name for name in public if not re.search(f"[`.]{name}`", text)] == []


def test_signatures_are_as_users_write_them():
    found = sections("posterior")
    assert "fit(make_model, data, *, likelihood='categorical'," in found["fit"][0]
    assert "NumberPrediction.interval(level=0.95)" in found["NumberPrediction"][0]
    assert "ClassPrediction.of" not in found["ClassPrediction"][0]
