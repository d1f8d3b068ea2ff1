"""What tuning found, as one JSON file for each program, signature and device.

A record only ever chooses among right kernels, so one that cannot be read or used is passed over.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tc.api import notices
from tc.api.backends import Backend
from tc.diagnostics import ArgumentError
from tc.ir.arguments import ArrayArgument, NumberArgument
from tc.options import Gpu, Options
from tc.pipeline import classes, front, plans
from tc.runtime import cache, cpu, stored
from tc.sizes.pattern import class_of

FORMAT = 1
FOLDER = "tuning"
ACCURACY = ("tf32", "fast_math")  # the options that only a user switches on


@dataclass(frozen=True)
class Subject:
    """What was tuned."""

    device: str
    types: Mapping[str, str]
    shapes: Mapping[str, list[int]]
    layouts: Mapping[str, str]
    accuracy: list[str]

    @classmethod
    def of(cls, signature: plans.Signature, backend: Backend, options: Options) -> Subject:
        arguments = signature.arguments.items()
        return cls(
            device_name(backend),
            {name: _type_name(argument) for name, argument in arguments},
            {name: list(argument.shape) for name, argument in arguments if isinstance(argument, ArrayArgument)},
            {name: repr(layout) for name, layout in signature.layouts.items()},
            [name for name in ACCURACY if getattr(options, name)],
        )

    def distance(self, other: Subject) -> tuple[bool, bool, float]:
        """Another device is further than any other types, and those are further than any shape."""
        pairs = (pair for name, shape in self.shapes.items() for pair in zip(shape, other.shapes.get(name, ())))
        doublings = sum(abs(math.log2(max(ours, 1) / max(theirs, 1))) for ours, theirs in pairs)
        return self.device != other.device, self.types != other.types, doublings


@dataclass(frozen=True)
class Trial:
    options: Options
    outcome: str  # "timed", "same plan", "impossible", "wrong", "crashed", "hung" or "failed"
    seconds: float | None = None
    plan: str | None = None  # its digest


@dataclass(frozen=True)
class Record:
    subject: Subject
    constants: Mapping[str, plans.Number]
    compiler: str  # the digest of the tc that made the trials
    options: Options
    seconds: float | None = None  # for a call with `options`, measured in turns with the default
    default_seconds: float | None = None
    trials: tuple[Trial, ...] = ()


def device_name(backend: Backend) -> str:
    if isinstance(backend.target, Gpu):
        return f"{backend.name}: {backend.target.arch}, {backend.target.multiprocessors} multiprocessors"
    return f"{backend.name}: {_processor()}, {cpu.thread_count()} threads"


@functools.cache
def _processor() -> str:
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(errors="replace")):
            return model[1]
    return platform.machine()


def _type_name(argument: front.Argument) -> str:
    match argument:
        case ArrayArgument(dtype, _):
            return str(dtype.value)
        case NumberArgument(value):
            return str(plans.number_class(value))
        case front.Def():
            return _program_name(argument)
    return str(argument)


def _program_name(unit: front.Unit) -> str:
    """The same wherever the source file lies."""
    key = unit.key.replace(unit.script.key, unit.script.content_key)
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', unit.name)[:40]}-{_short(key)}"


def _short(value: object) -> str:
    return cache.digest([json.dumps(value, sort_keys=True)])[:16]


def folder(unit: front.Unit) -> Path:
    return cache.root() / FOLDER / _program_name(unit)


def settings(options: Options) -> dict[str, Any]:
    """Those that differ from the default."""
    return {name: value for name, value in vars(options).items() if value != getattr(Options, name)}


def save(unit: front.Unit, record: Record) -> None:
    fields = {"format": FORMAT, "program": unit.name, **vars(record.subject), **vars(record)}
    fields["options"] = settings(record.options)
    head = [f" {json.dumps(k)}: {json.dumps(v)},\n" for k, v in fields.items() if k not in ("subject", "trials")]
    trials = ",\n".join(f"  {json.dumps(vars(t) | {'options': settings(t.options)})}" for t in record.trials)
    text = "".join(["{\n", *head, ' "trials": [\n', trials, "\n ]\n}\n"])
    name = f"{_short(vars(record.subject))}-{_short(record.constants)}.json"
    try:
        cache.private_folder(FOLDER)
        folder(unit).mkdir(mode=0o700, exist_ok=True)
        cache.write_atomically(folder(unit) / name, text.encode())
    except OSError as error:
        message = f"cannot save what tuning found ({error.strerror or error}), so pass it as options=. {cache.REMEDY}"
        notices.warn_once([message], unit.script.warned)


def _parse(fields: Mapping[str, Any]) -> Record:
    if fields["format"] != FORMAT:
        raise ValueError("another format")
    shapes = {name: [int(length) for length in shape] for name, shape in fields["shapes"].items()}
    if any(length.bit_length() > 63 for shape in shapes.values() for length in shape):
        raise ValueError("no array is so long")
    constants = dict(fields["constants"])
    if any(shapes.get(name) or not isinstance(value, int | float) for name, value in constants.items()):
        raise ValueError("a constant is not a number")
    subject = Subject(fields["device"], fields["types"], shapes, fields["layouts"], fields["accuracy"])
    options = Options(**fields["options"])
    if subject.accuracy != [name for name in ACCURACY if getattr(options, name)]:
        raise ValueError("it would change the accuracy")
    trials = tuple(
        Trial(Options(**trial["options"]), str(trial["outcome"]), _time(trial["seconds"]), _digest(trial["plan"]))
        for trial in fields["trials"]
    )
    seconds, default_seconds = (_time(fields[name]) for name in ("seconds", "default_seconds"))
    return Record(subject, constants, fields["compiler"], options, seconds, default_seconds, trials)


def _time(field: Any) -> float | None:
    if field is not None and not 0 <= field < 1e9:
        raise ValueError("no call takes that long")
    return None if field is None else float(field)


def _digest(field: Any) -> str | None:
    return None if field is None else str(field)


def _read(paths: Iterable[Path]) -> Iterator[Record]:
    unreadable = (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError, ArgumentError)
    with contextlib.suppress(OSError):
        for path in sorted(paths):
            try:
                yield _parse(stored.parse(path.read_bytes()))
            except unreadable:
                continue


def find(unit: front.Unit, signature: plans.Signature, backend: Backend, accuracy: Options) -> Record | None:
    """The record of just this call."""
    subject = Subject.of(signature, backend, accuracy)
    for record in _read(folder(unit).glob(f"{_short(vars(subject))}-*.json")):
        if record.subject == subject and _has_constants(record, signature):
            return record
    return None


def nearest(unit: front.Unit, subject: Subject) -> list[Record]:
    """All of the program's records, for any device and shapes, the nearest first."""
    return sorted(_read(folder(unit).glob("*.json")), key=lambda record: subject.distance(record.subject))


def of_class(unit: front.Unit, signature: plans.Signature, backend: Backend) -> Record | None:
    """The nearest record of a call that differs from this one only in lengths, each within its class."""

    def classes_of(subject: Subject) -> Subject:
        shapes = {name: [n if n < 2 else class_of(n)[1] for n in shape] for name, shape in subject.shapes.items()}
        return replace(subject, shapes=shapes, layouts=dict.fromkeys(subject.layouts, ""))

    subject = Subject.of(signature, backend, Options())
    alike = (record for record in nearest(unit, subject) if classes_of(record.subject) == classes_of(subject))
    return next((record for record in alike if _has_constants(record, signature)), None)


def _has_constants(record: Record, signature: plans.Signature) -> bool:
    return all(name in signature.arguments and signature.value_of(name) == v for name, v in record.constants.items())


def remembered(unit: front.Unit, signature: plans.Signature, backend: Backend, for_class: bool = False) -> Options:
    """The options for a call that gives none. `for_class`, a record of nearby sizes will do."""
    with contextlib.suppress(OSError, ArgumentError):  # another version of tc may have allowed what this one does not
        if backend.target and folder(unit).is_dir() and (record := find(unit, signature, backend, Options())):
            plans.plan(unit, signature, backend.target, record.options)
            return record.options
        if for_class and classes.are_on() and backend.target and (record := of_class(unit, signature, backend)):
            classes.plan(unit, signature, backend.target, record.options)
            return record.options
    return Options()
