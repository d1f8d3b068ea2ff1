"""The files in which old scripts ask for tuned options to be kept. They are JSON now."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tc.api import Spec, notices, records
from tc.compat.entry import Entry
from tc.compat.options import MappingOptions
from tc.diagnostics import ArgumentError, BackendError
from tc.options import Options
from tc.runtime import cache, stored

FORMAT = 1

FileName = str | os.PathLike[str]


def _key(entry: Entry, inputs: Sequence[Any]) -> str:
    specs = [Spec(value.shape, value.dtype) for value in inputs if hasattr(value, "shape")]
    types = ", ".join(f"{spec.dtype.name}{list(spec.shape)}" for spec in specs)
    return f"{entry.name}({types}) of {cache.digest(entry.source.split())[:16]}"


def _read(path: Path) -> dict[str, Any] | None:
    """For each key, the options for each back end. `None` if the file holds something else."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise BackendError(f"cannot read the options in {path}: {error.strerror}") from None
    if not content:  # scripts pass a temporary file that they have just made
        return {}
    try:
        document = stored.parse(content)
        return (
            {key: dict(found) for key, found in document["options"].items()} if document["format"] == FORMAT else None
        )
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def load(filename: FileName, entry: Entry, inputs: Sequence[Any]) -> MappingOptions | None:
    """Options that were tuned for another back end, or are impossible on this device, give the default."""
    everything = _read(Path(filename))
    if everything is None:
        notices.warn(f"{filename} holds no options that this version can read; tune again")
    found = (everything or {}).get(_key(entry, inputs))
    if found is None:
        return None
    backend = entry.function.compile(*inputs).backend
    try:
        options = Options(**found[backend])
        entry.function.compile(*inputs, options=options)
    except (KeyError, TypeError, ArgumentError):
        return MappingOptions()
    return MappingOptions(options)


def store(filename: FileName, entry: Entry, inputs: Sequence[Any], options: Options) -> None:
    path = Path(filename).resolve()
    everything = _read(path)
    if everything is None:
        with tempfile.NamedTemporaryFile(prefix=f"{path.name}.old-", dir=path.parent, delete=False) as kept:
            kept.write(path.read_bytes())
        notices.warn(f"{filename} was in another format, and is now {kept.name}")
        everything = {}
    backend = entry.function.compile(*inputs, options=options).backend
    everything.setdefault(_key(entry, inputs), {})[backend] = records.settings(options)
    write(path, json.dumps({"format": FORMAT, "options": everything}, indent=1) + "\n")


def write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # such as /dev/null, which must not be replaced
            path.write_bytes(text.encode())
        else:
            cache.write_atomically(path, text.encode())
    except OSError as error:
        raise BackendError(f"cannot write {path}: {error.strerror}") from None
