"""The reference pages: each name's signature and docstring, set above its example."""

import dataclasses
import inspect
import re
from importlib import import_module
from typing import Any

from fastcore.nbio import mk_cell

from ngld_nb.posterior.classes import ClassPrediction, LabelPrediction
from ngld_nb.posterior.conformal import Conformal
from ngld_nb.posterior.diagnosis import Diagnosis
from ngld_nb.posterior.predictions import GaussianPrediction, NumberPrediction
from tools.links import ROOT

RETURNED = {  # users receive these and never make them, so no constructor is shown
    kind.__name__: kind
    for kind in (
        ClassPrediction,
        LabelPrediction,
        NumberPrediction,
        GaussianPrediction,
        Diagnosis,
        Conformal,
    )
}
SHARED = "The arguments:"  # starts the cell that describes those which docstrings leave out


def parameters(thing: Any) -> list[inspect.Parameter]:
    """As a user writes them: without `self`, and without the annotations."""
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return []
    found = inspect.signature(thing).parameters.values()
    return [p.replace(annotation=p.empty) for p in found if p.name != "self"]


def _docstring(thing: Any) -> str:
    """A docstring as Markdown, with its `Args:` and `Attributes:` as lists."""
    text = inspect.cleandoc(thing.__doc__ or "").replace("Attributes:\n", "Attributes:\n\n")
    return re.sub(r"^    (\w+):", r"- `\1`:", text.replace("Args:\n", ""), flags=re.MULTILINE)


def _call(name: str, thing: Any, shared: dict[str, str]) -> str:
    """The signature, the docstring, and the `shared` line of each argument that it leaves out."""
    arguments = parameters(thing)
    signature = f"{name}{inspect.Signature(arguments)}"
    if inspect.isclass(thing) and issubclass(thing, Exception):
        signature = f"class {name}({', '.join(base.__name__ for base in thing.__bases__)})"
    text = _docstring(thing)
    lines = [shared[p.name] for p in arguments if p.name in shared and f"`{p.name}`" not in text]
    return f"::: signature\n```python\n{signature}\n```\n:::\n\n{text}\n\n" + "\n".join(lines)


def _attributes(kind: type) -> str:
    text = _docstring(kind)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = [f"`{field.name}`" for field in fields if field.name[0] != "_"]
    rest = [name for name in names if name not in text]
    if rest:
        text += f"\n\nIt also has {', '.join(rest)}."
    if kind.__base__ and kind.__base__ in RETURNED.values():
        text += f"\n\nIt has every member of `{kind.__base__.__name__}`."
    return text


def members(kind: type) -> dict[str, Any]:
    """The public properties and methods of a class. Only two classes repeat inherited ones."""
    found = {}
    for name in dir(kind) if kind.__name__ in ("SGLD", "EKSGLD") else vars(kind):
        member = getattr(kind, name)
        function = member.fget if isinstance(member, property) else member
        ours = str(getattr(function, "__module__", "")).startswith("ngld_nb")
        if not name.startswith("_") and ours and inspect.isroutine(function) and function.__doc__:
            found[f"{kind.__name__}.{name}"] = member
    return found


def _notebook_link(thing: Any) -> str:
    notebook = thing.__module__.removeprefix("ngld_nb.").replace(".", "/")
    if (ROOT / "nbs" / notebook).is_dir():
        notebook += "/index"
    return f"[Derivation and checks](../{notebook}.ipynb)"


def _entry(name: str, thing: Any, shared: dict[str, str]) -> tuple[str, str]:
    """What goes before a name's example, and what after it."""
    before = _attributes(thing) if name in RETURNED else _call(name, thing, shared)
    after = [_notebook_link(thing)]
    for title, member in (members(thing) if inspect.isclass(thing) else {}).items():
        text = _docstring(member) if isinstance(member, property) else _call(title, member, shared)
        after.append(f"### `{title}`\n\n{text}")
    return before, "\n\n".join(after)


def documented(cells: list[Any]) -> dict[str, tuple[str, str]]:
    """The entry of each name that heads a section. The notebook's title opens with their module."""
    texts = [cell.source for cell in cells if cell.cell_type == "markdown"]
    module = import_module(texts[0].split()[1].removesuffix(":"))
    lines = [line for text in texts if text.startswith(SHARED) for line in text.splitlines()[2:]]
    shared = {line.split("`")[1]: line for line in lines}
    names = [text.split("`")[1] for text in texts if text.startswith("## `")]
    return {n: _entry(n, RETURNED.get(n) or getattr(module, n), shared) for n in names}


def fill(cells: list[Any]) -> list[Any]:
    """A reference notebook's `cells`, with the entries around the examples."""
    entries, filled, after = documented(cells), [], ""
    for cell in cells:
        if cell.source.startswith("## `"):
            title, _, prose = cell.source.partition("\n")
            before, after = entries[title.split("`")[1]]
            cell.source = f"{title}\n\n{before}\n\n{prose}"
        if not cell.source.startswith(SHARED):
            filled.append(cell)
        if cell.cell_type == "code":
            filled.append(mk_cell(after, "markdown"))
    return filled
