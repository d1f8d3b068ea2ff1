"""Finds the data folders that ship with the package."""

from pathlib import Path
from typing import Literal


def folder(name: Literal["stdlib", "kernels"]) -> Path:
    """A wheel keeps the folder inside the package; a checkout or an editable install has it alongside."""
    package = Path(__file__).resolve().parent
    installed = package / f"_{name}"
    return installed if installed.is_dir() else package.parent / name
