"""JupyterLab, set so that opening and saving a notebook of the book leaves its file as it was."""

import sys
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelspec import get_kernel_dict
from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager
from jupyterlab.labapp import LabApp

from tools.tidy import tidy

KERNEL = {
    "kernelspec": {
        "name": "python3",
        "display_name": get_kernel_dict()["display_name"],
        "language": "python",
    },
    "language_info": IPythonKernel.language_info,
}


def _in_the_book(path: str, model: dict[str, Any]) -> bool:
    whole_notebook = model.get("type") == "notebook" and bool(model.get("content"))
    return whole_notebook and path.lstrip("/").startswith("nbs/")


class BookFiles(AsyncLargeFileManager):
    """JupyterLab writes its kernel's details into a notebook, and calls that an unsaved change.

    They differ between machines, so the files leave them out. Here they are added on the way
    to the browser, and dropped on the way back, with the execution counts.
    """

    async def get(self, path: str, *arguments: Any, **options: Any) -> Any:
        model = await super().get(path, *arguments, **options)
        if _in_the_book(path, model):
            model["content"]["metadata"].update(KERNEL)
        return model

    async def save(self, model: Any, path: str = "") -> Any:
        if _in_the_book(path, model):
            tidy(model["content"])
        return await super().save(model, path)


if __name__ == "__main__":
    manager = "--ServerApp.contents_manager_class=tools.lab.BookFiles"
    LabApp.launch_instance([manager, *sys.argv[1:]])
