"""The site's generated text: the API reference, and each study's verdicts and figures."""

import inspect
import re
from html import escape
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd

from ngld_nb.posterior.diagnosis import Diagnosis
from ngld_nb.posterior.predictions import ClassPrediction, GaussianPrediction
from tools.links import ROOT

MODULES = ["", ".optim", ".metrics", ".chains", ".plots", ".studies.eksgld", ".studies.bnn"]
REFERENCE_HEAD = """# API reference

Every public name, with its signature and docstring. A program that uses only these, the
[`ngld-nb` command](cli.ipynb) and the run notebooks' parameters will keep working in later
releases. Deeper modules are the book's workings, and may change.
"""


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
    """A docstring as Markdown, with its `Args:` as a list."""
    text = inspect.cleandoc(thing.__doc__ or "")
    return re.sub(r"^    (\w+):", r"- `\1`:", text.replace("Args:\n", ""), flags=re.MULTILINE)


def _entry(name: str, thing: Any, level: int = 3) -> str:
    text = f"{'#' * level} `{name}`\n\n```python\n{_signature(name, thing)}\n```\n\n"
    text += f"{_docstring(thing)}\n\n"
    if level == 3:
        notebook = thing.__module__.removeprefix("ngld_nb.").replace(".", "/")
        text += f"[Derivation and checks]({notebook}.ipynb)\n\n"
    for method in dir(thing) if inspect.isclass(thing) else []:
        member = getattr(thing, method)
        ours = str(getattr(member, "__module__", "")).startswith("ngld_nb")
        if ours and inspect.isroutine(member) and member.__doc__ and not method.startswith("_"):
            inherited = method not in vars(thing) and name not in ("SGLD", "EKSGLD", "Posterior")
            text += "" if inherited else _entry(f"{name}.{method}", member, level=4)
    return text


def _returned(kind: type) -> str:
    """A class whose objects users receive and never make."""
    name = kind.__name__
    text = f"### `{name}`\n\n```python\n{_signature(name, kind)}\n```\n\n{_docstring(kind)}\n\n"
    for member, thing in vars(kind).items():
        if isinstance(thing, property):
            text += f"#### `{name}.{member}`\n\n{_docstring(thing)}\n\n"
        elif inspect.isfunction(thing) and not member.startswith("_"):
            text += _entry(f"{name}.{member}", thing, level=4)
    return text


def reference() -> str:
    text = REFERENCE_HEAD
    for module in (import_module(f"ngld_nb{suffix}") for suffix in MODULES):
        text += f"\n## `{module.__name__}`\n\n"
        text += "".join(_entry(name, getattr(module, name)) for name in module.__all__)
    text += "\n## What a posterior returns\n\nThe arguments shown are the object's attributes.\n\n"
    return text + "".join(map(_returned, (ClassPrediction, GaussianPrediction, Diagnosis)))


def _figure_order(path: Path) -> tuple[int, str]:
    number, _, variant = path.stem.removeprefix("figure").partition("-")
    return int(number), variant


def appendix(folder: str) -> str:
    """What follows a study's report on the site: every verdict, then every figure."""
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
    for path in sorted((ROOT / folder / "figures").glob("*.png"), key=_figure_order):
        title = "Figure {} {}".format(*_figure_order(path)).strip()
        text += f'![](figures/{path.name}){{fig-alt="{title}"}}\n\n'
    return text
