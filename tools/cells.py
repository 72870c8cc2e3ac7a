"""How a notebook's cells are shown on the site: what is folded, and what is spelt out."""

import ast
import re
from itertools import groupby
from typing import Any

from fastcore.nbio import mk_cell


def unbroken(text: str) -> str:
    """`text` with no line break possible between a value and its error."""
    return text.replace(" ± ", "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}")


def breakable(text: str) -> str:
    """`text`, where equations that stand side by side break between them, and not within."""

    def grouped(equation: re.Match[str]) -> str:
        if r"\begin" in equation[1] or r"\qquad" not in equation[1]:
            return equation[0]
        parts = [f"{{{part}}}" if len(part) < 70 else part for part in equation[1].split(r"\qquad")]
        return "$$" + r"\qquad\allowbreak ".join(parts) + "$$"

    return re.sub(r"\$\$(.+?)\$\$", grouped, text, flags=re.DOTALL)


def _folded(code: str, summary: str) -> str:
    return f'#| code-fold: true\n#| code-summary: "{summary}"\n{code}'


def _is_import(cell: Any) -> bool:
    """Whether nbdev would hide the cell, and it only imports."""
    hidden = cell.source.partition("\n")[0] in ("#| export", "#| exporti", "#| hide")
    imports = ast.Import, ast.ImportFrom
    return hidden and all(isinstance(node, imports) for node in ast.parse(cell.source).body)


def joined_imports(cells: list[Any]) -> list[Any]:
    """`cells`, with each run of hidden imports as one folded cell."""
    joined = []
    for imports, run in groupby(cells, _is_import):
        if imports:
            code = "\n".join(cell.source.partition("\n")[2] for cell in run)
            joined.append(mk_cell(_folded(code, "Imports, which the code below needs")))
        else:
            joined += run
    return joined


def show_code(cell: Any) -> None:
    """nbdev would hide most exported code. A book shows all of it, with the plumbing folded."""
    directive, _, code = cell.source.partition("\n")
    if directive == "#| exports":
        cell.source = code
    elif directive in ("#| export", "#| exporti", "#| hide", "#| echo: false"):
        definitions = ast.FunctionDef, ast.ClassDef
        names = [node.name for node in ast.parse(code).body if isinstance(node, definitions)]
        cell.source = _folded(code, f"`{', '.join(names)}`" if names else "Code")
    cell.source = re.sub(r"^#\| fig-cap:(.*)", r"\g<0>\n#| fig-alt:\1", cell.source, flags=re.M)


def inline_html(cell: Any) -> None:
    """Quarto fetches jQuery from a CDN for any HTML output, so ours pass as Markdown."""
    for data in (output.get("data", {}) for output in cell.outputs):
        html = data.pop("text/html", None)
        if html:
            lines = unbroken("".join(html)).splitlines(True)
            data["text/markdown"] = ["```{=html}\n", *lines, "\n```"]
