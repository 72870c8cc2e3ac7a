"""The site's generated text: the API reference, and each study's verdicts and figures."""

import dataclasses
import inspect
import re
from html import escape
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd

from ngld_nb.posterior.classes import ClassPrediction, LabelPrediction
from ngld_nb.posterior.conformal import Conformal
from ngld_nb.posterior.diagnosis import Diagnosis
from ngld_nb.posterior.predictions import GaussianPrediction, NumberPrediction
from tools.links import ROOT

MODULES = [
    "",
    ".estimators",
    ".optim",
    ".metrics",
    ".chains",
    ".plots",
    ".studies.eksgld",
    ".studies.bnn",
]
REFERENCE_HEAD = """# API reference

Every public name, with its signature and docstring. A program that uses only these, the
[`ngld-nb` command](cli.ipynb) and the run notebooks' parameters will keep working in later
releases. Deeper modules are the book's workings, and may change.
"""
RETURNED: dict[type, str] = {
    ClassPrediction: 'From `predict`, under `"categorical"` or your own `Categorical`.',
    LabelPrediction: 'From `predict`, under `"bernoulli"` or your own `Bernoulli`.',
    NumberPrediction: "From `predict`, under any likelihood of numbers.",
    GaussianPrediction: 'From `predict`, under `"gaussian"`.',
    Diagnosis: "From `diagnose`.",
    Conformal: "From `conformal`.",
}


def _signature(name: str, thing: Any) -> str:
    """The call as a user writes it: without `self`, and without the annotations."""
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return f"class {name}({', '.join(base.__name__ for base in thing.__bases__)})"
    signature = inspect.signature(thing)
    parameters = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def _docstring(thing: Any) -> str:
    """A docstring as Markdown, with its `Args:` and `Attributes:` as lists."""
    text = inspect.cleandoc(thing.__doc__ or "").replace("Attributes:\n", "Attributes:\n\n")
    return re.sub(r"^    (\w+):", r"- `\1`:", text.replace("Args:\n", ""), flags=re.MULTILINE)


def _notebook_link(thing: Any) -> str:
    notebook = thing.__module__.removeprefix("ngld_nb.").replace(".", "/")
    if (ROOT / "nbs" / notebook).is_dir():
        notebook += "/index"
    return f"[Derivation and checks]({notebook}.ipynb)\n\n"


def _members(kind: type) -> str:
    """The public properties and methods of a class. Only two classes repeat inherited ones."""
    text = ""
    for name in dir(kind) if kind.__name__ in ("SGLD", "EKSGLD") else vars(kind):
        member = getattr(kind, name)
        function = member.fget if isinstance(member, property) else member
        ours = str(getattr(function, "__module__", "")).startswith("ngld_nb")
        if name.startswith("_") or not (ours and inspect.isroutine(function) and function.__doc__):
            continue
        title = f"{kind.__name__}.{name}"
        text += f"#### `{title}`\n\n"
        if not isinstance(member, property):
            text += f"```python\n{_signature(title, member)}\n```\n\n"
        text += f"{_docstring(member)}\n\n"
    return text


def _entry(name: str, thing: Any) -> str:
    """A function or a class that users call."""
    text = f"### `{name}`\n\n```python\n{_signature(name, thing)}\n```\n\n"
    text += f"{_docstring(thing)}\n\n{_notebook_link(thing)}"
    return text + _members(thing) if inspect.isclass(thing) else text


def _returned(kind: type, source: str) -> str:
    """A class whose objects users receive and never make, so its constructor is not shown."""
    text = f"### `{kind.__name__}`\n\n{source}"
    if kind.__base__ in RETURNED:
        text += f" It has every member of `{kind.__base__.__name__}`."
    text += f"\n\n{_docstring(kind)}\n\n"
    if dataclasses.is_dataclass(kind):
        public = [field.name for field in dataclasses.fields(kind) if field.name[0] != "_"]
        names = ", ".join(f"`{name}`" for name in public)
        text += f"Attributes: {names}.\n\n"
    return text + _notebook_link(kind) + _members(kind)


def reference() -> str:
    """The API reference as Markdown: every public name, then what a posterior returns."""
    text = REFERENCE_HEAD
    for module in (import_module(f"ngld_nb{suffix}") for suffix in MODULES):
        text += f"\n## `{module.__name__}`\n\n"
        text += "".join(_entry(name, getattr(module, name)) for name in module.__all__)
    text += "\n## What a posterior returns\n\n"
    return text + "".join(_returned(kind, source) for kind, source in RETURNED.items())


def _figure_order(path: Path) -> tuple[int, str]:
    number, _, variant = path.stem.removeprefix("figure").partition("-")
    return int(number), variant


def appendix(folder: str, figures: Path) -> str:
    """What follows a study's report on the site: every verdict, then all the `figures`."""
    if not (ROOT / folder / "claims.csv").exists():
        return ""
    text = "\n## Every verdict\n\n```{=html}\n"
    claims = pd.read_csv(ROOT / folder / "claims.csv").map(escape).to_dict("records")
    for row in sorted(claims, key=lambda row: row["verdict"] == "not run"):
        badge = f'<span class="verdict {row["verdict"].replace(" ", "-")}">{row["verdict"]}</span>'
        text += f"<details class='claim'><summary>{badge} {row['claim']}</summary>"
        text += f"<p><b>Criterion.</b> {row['criterion']}</p>"
        text += f"<p><b>Evidence.</b> {row['evidence']}</p></details>\n"
    text += "```\n\n## Every figure\n\n"
    for path in sorted(figures.glob("figure*.png"), key=_figure_order):
        title = "Figure {} {}".format(*_figure_order(path)).strip()
        text += f'![](figures/{path.name}){{fig-alt="{title}"}}\n\n'
    return text
