"""The file of an exported executable: a zip archive of JSON and machine code. See docs/deploying.md."""

from __future__ import annotations

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tc import plan
from tc.diagnostics import BackendError
from tc.runtime import cache, stored

FORMAT = 1
_KIND = "tc executable"
_MANIFEST = "manifest.json"
_RECORDS = {
    kind.__name__: kind
    for kind in (
        *(plan.Plan, plan.Buffer, plan.Launch, plan.Repeat),
        *(plan.Pointer, plan.Scalar, plan.TensorMap, plan.BoundsCheck),
    )
}


def write(path: Path, manifest: Mapping[str, Any], images: Mapping[str, bytes]) -> None:
    def members() -> Iterator[tuple[str, bytes]]:
        yield _MANIFEST, json.dumps({"kind": _KIND, "format": FORMAT, **manifest}).encode()
        yield from images.items()

    with cache.replacing(path) as stream, zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members():
            archive.writestr(name, content)


def read(path: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Every member is checked against its CRC."""
    with path.open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                members = {name: archive.read(name) for name in archive.namelist()}
            manifest = stored.parse(members.pop(_MANIFEST))
            version = manifest["format"] if manifest["kind"] == _KIND else None
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            KeyError,
            OSError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise damaged(path, error) from None
    if version != FORMAT:
        raise BackendError(f"{path} has format {version}, and this tc reads format {FORMAT}; upgrade tc")
    return manifest, members


def damaged(path: Path, cause: object) -> BackendError:
    return BackendError(f"{path} is cut short, damaged, or no executable of tc ({cause}); copy or export it again")


def flattened(thing: Any, leaves: list[Any]) -> Any:
    """The structure of a plan, with its numbers and strings moved to `leaves`. Plans of one class differ only there."""
    if dataclasses.is_dataclass(thing):
        return {"record": type(thing).__name__, "fields": flattened(vars(thing), leaves)["entries"]}
    if isinstance(thing, Mapping):
        return {"entries": {name: flattened(value, leaves) for name, value in thing.items()}}
    if isinstance(thing, tuple):
        return [flattened(item, leaves) for item in thing]
    leaves.append(thing)
    return 0


def rebuilt(structure: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(structure, list):
        return tuple(rebuilt(item, leaves) for item in structure)
    if not isinstance(structure, dict):
        return next(leaves)
    parts = structure["fields" if "record" in structure else "entries"]
    values = {name: rebuilt(part, leaves) for name, part in parts.items()}
    return _RECORDS[structure["record"]](**values) if "record" in structure else values
