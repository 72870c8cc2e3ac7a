"""The one form in which a notebook is stored, whether JupyterLab saves it or an export does."""

import base64
import io
import re
from typing import Any

from nbdev.clean import clean_nb
from PIL import Image

_BAR = re.compile(r"\[\d\d:\d\d[<,].*/\w+\]")  # the times at the end of tqdm's line


def size_images(cell: Any, per_inch: int) -> None:
    """Have each figure shown at `per_inch` pixels, whatever resolution it was stored at."""
    for output in cell.get("outputs", []):
        png = output.get("data", {}).get("image/png")
        if png:
            with Image.open(io.BytesIO(base64.b64decode("".join(png)))) as image:
                scale = per_inch / image.info.get("dpi", [per_inch])[0]
                width, height = (round(scale * side) for side in image.size)
            output["metadata"] = {"image/png": {"width": width, "height": height}}


def drop_progress(cell: Any) -> None:
    """Take out the bars line by line, since Jupyter joins one to the warning that follows it."""
    for output in list(cell.get("outputs", [])):
        if output.get("name") == "stderr":
            lines = "".join(output["text"]).splitlines(keepends=True)
            kept = [line for line in lines if line.strip() and not _BAR.search(line)]
            if not kept:
                cell["outputs"].remove(output)
            elif kept != lines:
                output["text"] = "".join(kept)


def tidy(notebook: Any) -> None:
    """Drop what differs between runs and machines, progress bars too, and size the figures."""
    clean_nb(notebook, allowed_cell_metadata_keys=["tags"])  # papermill finds parameters by a tag
    for cell in notebook["cells"]:
        drop_progress(cell)
        size_images(cell, per_inch=100)
