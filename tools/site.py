"""Build the site in _docs/: nbdev prepares the notebooks in _proc/, and Quarto renders them."""

import argparse
import posixpath
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from typing import Any

import nbformat
from fastcore.nbio import mk_cell, read_nb, write_nb
from nbdev import processors
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor

from ngld_nb.studies.pages import filled
from tools import reference, results
from tools.cells import breakable, inline_html, joined_imports, show_code, unbroken
from tools.colab import Home, copy_path, standalone, stands_alone
from tools.links import ROOT, notebooks, on_site, relink
from tools.tidy import size_images

STAGE = ROOT / "_proc"
SITE = ROOT / "_docs"
REPORTS = sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("papers/*/*.md"))
MARKDOWN = ["CONTRIBUTING.md", *REPORTS]
ARCHIVE = "ngld_nb.tar.gz"
NO_QUARTO = """make docs needs Quarto, which is not on the PATH. Either
  install it from https://quarto.org/docs/get-started/, or
  conda create -n quarto -c conda-forge quarto && conda run -n quarto make docs
"""


def _staged(path: str) -> Path:
    copy = STAGE / on_site(path)
    copy.parent.mkdir(parents=True, exist_ok=True)
    return copy


def _relinked(text: str, source: str) -> str:
    """`text` with its links pointed at the site. Files that are not pages are copied there."""

    def address(target: str) -> str:
        if not target.endswith((".ipynb", ".md")) and not _staged(target).exists():
            shutil.copy(ROOT / target, _staged(target))
        return posixpath.relpath(on_site(target), posixpath.dirname(on_site(source)) or ".")

    return relink(text, source, address)


def _prose(text: str, source: str) -> str:
    """Markdown from the file `source`, as Quarto needs it. It takes no alt text from a caption."""

    def described(image: re.Match[str]) -> str:
        alt = re.sub(r'["\\]', "", image[2])
        return f'{image[1]}{{fig-alt="{alt}" {image[3] or ""}}}'

    text = breakable(unbroken(_relinked(text, source)))
    return re.sub(r"^(!\[(.+)\]\(\S+?\))(?:\{(.*)\})?$", described, text, flags=re.MULTILINE)


def install_text(home: Home | None) -> str:
    """How to get the code: from its repository if that is known, and else from the site."""
    if home:
        source = f'pip install "git+{home.repository}@{home.ref}"'
        return f"```sh\n{source}\n```\n\nFor the whole code, `git clone {home.repository}`."
    return (
        f'<a href="{ARCHIVE}">Download the code</a>, and run:\n\n'
        f"```sh\ntar xzf {ARCHIVE} && cd ngld_nb\npip install .\n```"
    )


def _write_archive(path: Path) -> None:
    """The files that git tracks, as they are now."""
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    with tarfile.open(path, "w:gz", compresslevel=6) as archive:
        for name in names:
            if (ROOT / name).is_file():
                archive.add(ROOT / name, f"ngld_nb/{name}")


def _generated(path: str, cells: list[Any], home: Home | None) -> list[Any]:
    """The `cells` of the notebook at `path`, with whatever the site adds to them."""
    if found := re.fullmatch(r"nbs/report_(\w+)\.ipynb", path):
        return results.report(cells, found[1], STAGE)
    if found := re.fullmatch(r"nbs/studies/(\w+)/claims\.ipynb", path):
        return results.claims(cells, found[1])
    if re.fullmatch(r"nbs/reference/(?!index).*", path):
        return reference.fill(cells)
    if path == "nbs/index.ipynb":
        cells[1].source = filled(cells[1].source, {"install": install_text(home)})
    return cells


def _stage_notebook(path: str, home: Home | None) -> None:
    notebook = read_nb(ROOT / path)
    notebook.cells = joined_imports(_generated(path, list(notebook.cells), home))
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _prose(cell.source, path)
        elif cell.cell_type == "code":
            show_code(cell)
            inline_html(cell)
            size_images(cell, per_inch=110)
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
    title, _, body = _prose(text, path).partition("\n")
    _staged(path).write_text(f'---\ntitle: "{title.removeprefix("# ")}"\n---\n{body}', "utf-8")


def stage(home: Home | None) -> None:
    """Write the Quarto project."""
    shutil.rmtree(STAGE, ignore_errors=True)
    shutil.copytree(ROOT / "nbs", STAGE, ignore=shutil.ignore_patterns("*.ipynb", ".*"))
    for path in notebooks():
        _stage_notebook(path, home)
    for path in MARKDOWN:
        _stage_markdown((ROOT / path).read_text("utf-8"), path)
    if not home:
        _write_archive(STAGE / ARCHIVE)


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
