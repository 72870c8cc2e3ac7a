"""Build the site in _docs/: nbdev prepares the notebooks in _proc/, and Quarto renders them."""

import argparse
import ast
import base64
import io
import posixpath
import shutil
import subprocess
from pathlib import Path
from typing import Any

import nbformat
from fastcore.nbio import mk_cell, read_nb, write_nb
from nbdev import processors
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor
from PIL import Image

from ngld_nb.studies import bnn, eksgld
from tools import pages
from tools.colab import Home, copy_path, standalone, stands_alone
from tools.links import ROOT, notebooks, on_site, relink

STAGE = ROOT / "_proc"
SITE = ROOT / "_docs"
STUDIES = "eksgld", "bnn", "uci", "verdict", "beyond"
MARKDOWN = ["CONTRIBUTING.md", *(f"papers/{study}/README.md" for study in STUDIES)]
NO_QUARTO = """make docs needs Quarto, which is not on the PATH. Either
  install it from https://quarto.org/docs/get-started/, or
  conda create -n quarto -c conda-forge quarto && conda run -n quarto make docs
"""


def _staged(path: str) -> Path:
    copy = STAGE / on_site(path)
    copy.parent.mkdir(parents=True, exist_ok=True)
    return copy


def _unbroken(text: str) -> str:
    """`text` with no line break possible between a value and its error."""
    return text.replace(" ± ", "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}")


def _relinked(text: str, source: str) -> str:
    """`text` with its links pointed at the site. Files that are not pages are copied there."""

    def address(target: str) -> str:
        if not target.endswith((".ipynb", ".md")) and not _staged(target).exists():
            shutil.copy(ROOT / target, _staged(target))
        return posixpath.relpath(on_site(target), posixpath.dirname(on_site(source)) or ".")

    return relink(text, source, address)


def _show_exports(cell: Any) -> None:
    """nbdev would hide most exported code. A book shows it, with the plumbing folded."""
    directive, _, code = cell.source.partition("\n")
    if directive == "#| exports":
        cell.source = code
    elif directive in ("#| export", "#| exporti"):
        definitions = ast.FunctionDef, ast.ClassDef
        body = ast.parse(code).body
        names = ", ".join(node.name for node in body if isinstance(node, definitions))
        if names or any(isinstance(n, ast.Assign) and "_all_" not in code for n in body):
            cell.source = f'#| code-fold: true\n#| code-summary: "`{names or "Code"}`"\n{code}'


def _inline_html(cell: Any) -> None:
    """Quarto fetches jQuery from a CDN for any HTML output, so ours pass as Markdown."""
    for data in (output.get("data", {}) for output in cell.outputs):
        html = data.pop("text/html", None)
        if html:
            lines = _unbroken("".join(html)).splitlines(True)
            data["text/markdown"] = ["```{=html}\n", *lines, "\n```"]


def _size_images(cell: Any) -> None:
    """Show a figure at 110 pixels to the inch, whatever resolution it was stored at."""
    for output in cell.outputs:
        png = output.get("data", {}).get("image/png")
        if png:
            with Image.open(io.BytesIO(base64.b64decode("".join(png)))) as image:
                width, height = (round(110 * side / image.info["dpi"][0]) for side in image.size)
            output["metadata"] = {"image/png": {"width": width, "height": height}}


def _stage_notebook(path: str, home: Home | None) -> None:
    notebook = read_nb(ROOT / path)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _unbroken(_relinked(cell.source, path))
        elif cell.cell_type == "code":
            _show_exports(cell)
            _inline_html(cell)
            _size_images(cell)
    if home and stands_alone(path):
        copy = posixpath.relpath(copy_path(path), posixpath.dirname(on_site(path)) or ".")
        links = {"Open in Colab": home.colab_link(path), "Download this notebook": copy}
        anchors = [f'<a href="{url}">{text}</a>' for text, url in links.items() if url]
        notebook.cells.insert(1, mk_cell(" · ".join(anchors), "markdown"))
        nbformat.write(standalone(path, home), _staged(copy_path(path)))
    steps = [FrontmatterProc, processors.strip_ansi, processors.rm_export]
    NBProcessor(nb=notebook, procs=steps, rm_directives="quarto").process()
    write_nb(notebook, _staged(path))


def _stage_markdown(text: str, path: str) -> None:
    title, _, body = _unbroken(_relinked(text, path)).partition("\n")
    _staged(path).write_text(f'---\ntitle: "{title.removeprefix("# ")}"\n---\n{body}', "utf-8")


def stage(home: Home | None) -> None:
    """Write the Quarto project."""
    shutil.rmtree(STAGE, ignore_errors=True)
    shutil.copytree(ROOT / "nbs", STAGE, ignore=shutil.ignore_patterns("*.ipynb", ".*"))
    for path in notebooks():
        _stage_notebook(path, home)
    for name, study in {"eksgld": eksgld, "bnn": bnn}.items():  # most figures are not committed
        study.write_report(ROOT / f"papers/{name}/results", STAGE / "papers" / name)
    for path in MARKDOWN:
        folder = posixpath.dirname(path)
        appendix = pages.appendix(folder, STAGE / folder / "figures")
        _stage_markdown((ROOT / path).read_text("utf-8") + appendix, path)
    _stage_markdown(pages.reference(), "nbs/reference.md")


def build(home: Home | None) -> None:
    """Stage the pages, render them, and replace the site with the result."""
    stage(home)
    subprocess.run(["quarto", "render", str(STAGE), "--no-execute"], check=True)
    shutil.rmtree(SITE, ignore_errors=True)
    shutil.move(STAGE / "_docs", SITE)


def main() -> None:
    """Build the site as the command line asks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repository", help="a git URL; adds notebooks that install from it")
    parser.add_argument("--ref", default="main", help="the commit, tag or branch that they install")
    parser.add_argument("--site", help="the site's address, for those notebooks' links")
    args = parser.parse_args()
    if not shutil.which("quarto"):
        parser.exit(1, NO_QUARTO)
    try:
        home = Home(args.repository, args.ref, args.site) if args.repository else None
    except ValueError as error:
        parser.error(str(error))
    build(home)
    print("Read it with: python -m http.server --bind 127.0.0.1 --directory _docs")


if __name__ == "__main__":
    main()
