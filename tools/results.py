"""The pages of the site that show the committed results: both reports, and their verdicts."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
from bs4 import BeautifulSoup
from fastcore.nbio import mk_cell

from ngld_nb.runs.settings import Settings
from ngld_nb.studies import bnn, eksgld
from ngld_nb.studies.pages import claims_html, tally
from tools.links import ROOT

STUDIES: dict[str, Any] = {"eksgld": eksgld, "bnn": bnn}


def _raw(markup: str) -> str:
    return f"```{{=html}}\n{markup}\n```\n"


def _literal(text: str) -> str:
    """`text`, with nothing in it that Markdown would interpret."""
    return re.sub(r"([^\w\s.,:;%()-]|_)", lambda c: "\\" * c[0].isascii() + c[0], text)


def _as_markdown(markup: str, study: str) -> str:
    """A part of a report. Its figures become files with captions, which the site can enlarge."""
    blocks = []
    for part in BeautifulSoup(markup, "html.parser").find_all(recursive=False):
        if part.img:
            caption = _literal(str(part.img["alt"]))
            path = f"../papers/{study}/figures/{part.img['data-file']}"
            blocks.append(f"![{caption}]({path}){{width={part.img['width']}}}\n")
        elif part.name == "h3":
            blocks.append(f"### {_literal(part.get_text())}\n")
        else:
            blocks.append(_raw(str(part)))
    return "\n".join(blocks)


def report(cells: list[Any], study: str, stage: Path) -> list[Any]:
    """A report notebook's `cells`, with what each shows for `papers/` in place of its code."""
    scale, _ = Settings.read().preset("cpu")
    folder = f"papers/{study}"
    written = STUDIES[study].write_report(ROOT / folder / "results", stage / folder, scale)
    filled = []
    for cell in cells:
        if cell.cell_type == "markdown":
            filled.append(cell)
        elif cell.cell_type == "code" and "report." in cell.source:
            shown = eval(cell.source.splitlines()[-1], {"report": written})
            filled.append(mk_cell(_as_markdown(shown.markup, study), "markdown"))
    return filled


def claims(cells: list[Any], study: str) -> list[Any]:
    """The `cells` of a study's claims, led by every verdict."""
    table = pd.read_csv(ROOT / f"papers/{study}/claims.csv")
    verdicts = _raw((tally(table) + claims_html(table)).markup)
    text = f"## Verdicts\n\n± is half of a 95% interval.\n\n{verdicts}\n## How they are judged"
    return [cells[0], mk_cell(text, "markdown"), *cells[1:]]
