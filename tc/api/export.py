"""Writes an executable to one file. There is no compiler where it is loaded, so each of its sizes is checked here."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tc.api.backends import Backend
from tc.api.loaded import described, machine_of
from tc.diagnostics import ArgumentError, CompileError
from tc.options import Options
from tc.pipeline import classes, front, plans
from tc.plan import Plan
from tc.runtime import archive, cache, cpu, nvrtc

_MOST_VARIANTS = 64  # sets of kernels


def export(
    path: Any,
    unit: front.Unit,
    signatures: Iterable[plans.Signature],
    backend: Backend,
    options: Options,
    general: bool,
) -> None:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"export takes the path of a file, not {type(path).__name__}")
    if backend.name not in ("cpu", "cuda") or backend.target is None:
        raise ArgumentError(f"only cpu and cuda have machine code to export, and not {backend.name}")
    contents, planner = _Contents(), classes.general if general else plans.plan
    constants: set[str] = set()
    calls: list[tuple[plans.Signature, dict[str, Any]]] = []
    for signature in (replace(own, layouts={}) for own in signatures):
        try:
            planned = planner(unit, signature, backend.target, options)
        except (CompileError, ArgumentError) as error:
            where = [error.line, error.column] if isinstance(error, CompileError) else None
            calls.append((signature, {"error": str(error), "where": where}))
            continue
        constants |= planned.constants
        calls.append((signature, {"read": sorted(planned.read), **contents.add(unit.name, planned.plan)}))
    manifest = {
        "name": unit.name,
        "doc": unit.doc,
        "parameters": [[p.name, p.inout, p.is_def, p.is_scalar, p.has_default] for p in unit.parameters],
        "results": unit.results,
        "constants": sorted(constants),
        "backend": backend.name,
        "machine": machine_of(backend),
        "variants": list(contents.variants.values()),
        "calls": [[described(signature, constants), call] for signature, call in calls],
    }
    archive.write(Path(path), manifest, contents.images)


class _Contents:
    """A plan is kept as what it has that differs from the first with the same kernels and structure."""

    def __init__(self) -> None:
        self.variants: dict[object, dict[str, Any]] = {}
        self.images: dict[str, bytes] = {}

    def add(self, name: str, plan: Plan) -> dict[str, Any]:
        leaves: list[Any] = []
        kernels = tuple((kernel, "") for kernel, _ in plan.kernels)
        bare = replace(plan, prelude="", kernels=kernels, explanations=(), purposes=(), warnings=())
        structure = archive.flattened(bare, leaves)
        key = plan.kernels, json.dumps(structure)
        if key not in self.variants:
            if len(self.variants) == _MOST_VARIANTS:
                cause = f"its sizes need over {_MOST_VARIANTS} sets of kernels, since some compile exactly"
                raise ArgumentError(f"{name} cannot be exported: {cause}. Let fewer sizes be dynamic.")
            built = cpu.images(plan) if plan.arch == "cpu" else {k: c.image for k, c in nvrtc.cubins(plan).items()}
            members = {kernel: f"code/{cache.digest([image.hex()])[:32]}" for kernel, image in built.items()}
            self.images.update({members[kernel]: image for kernel, image in built.items()})
            self.variants[key] = {"number": len(self.variants), "plan": structure, "leaves": leaves, "code": members}
        first = self.variants[key]
        changes = [[n, new] for n, (old, new) in enumerate(zip(first["leaves"], leaves)) if repr(old) != repr(new)]
        return {"variant": first["number"], "changes": changes}
