"""Where each file of the repository lies on the site, and how Markdown links follow it there."""

import posixpath
import re
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parent.parent
_LOCAL_LINK = re.compile(r"(?<=\]\()[^)\s:#]+(?=(#[^)]*)?\))")


def notebooks() -> list[str]:
    """The book's notebooks. Here and below, a path starts at the repository's root."""
    paths = (path.relative_to(ROOT) for path in ROOT.glob("nbs/**/*.ipynb"))
    return sorted(path.as_posix() for path in paths if ".ipynb_checkpoints" not in path.parts)


def on_site(path: str) -> str:
    """The path of a file's copy in the Quarto project, which renders no README."""
    path = "nbs/index.ipynb" if path == "README.md" else path
    return path.removeprefix("nbs/").replace("README.md", "index.md")


def as_page(path: str) -> str:
    """The path of a file in the finished site."""
    return re.sub(r"\.(ipynb|md)$", ".html", on_site(path))


def relink(text: str, source: str, address: Callable[[str], str]) -> str:
    """`text` from the file `source`, with each local link's target replaced by its `address`."""

    def replace(link: re.Match[str]) -> str:
        return address(posixpath.normpath(posixpath.join(posixpath.dirname(source), link[0])))

    return _LOCAL_LINK.sub(replace, text)
