"""The `tc` command."""

from __future__ import annotations

import argparse
import functools
import io
import json
import os
import sys
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tc.api import Executable, Function, Program, backends, doctor, literals, load
from tc.diagnostics import ArgumentError, Error, TCWarning
from tc.ir.dtypes import DType

_VIEWS: dict[str, Callable[[Executable], str]] = {
    "schedule": lambda executable: executable.schedule,
    "cuda": lambda executable: executable.source,
    "ptx": lambda executable: executable.ptx,
    "c": lambda executable: executable.source,
    "plan": lambda executable: json.dumps(executable.plan, indent=2),
    "explain": Executable.explain,
}
_ARGUMENT_HELP = (
    "x.npy; a number; a shape such as 128x1024 or 128x1024:half, for random data; or a def's name. "
    "NAME=ARG names its parameter"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tc", description="Checks, runs and looks inside Tensor Comprehensions.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], int], *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        sub = commands.add_parser(run.__name__.strip("_"), parents=parents, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(command=run)
        return sub

    imports = argparse.ArgumentParser(add_help=False)
    imports.add_argument(
        "--import", dest="imports", action="append", default=[], metavar="FILE", help="a file whose defs can be called"
    )
    call = argparse.ArgumentParser(add_help=False, parents=[imports])
    call.add_argument("file", metavar="FILE")
    call.add_argument("name", metavar="DEF")
    call.add_argument("arguments", metavar="ARG", nargs="*", help=_ARGUMENT_HELP)
    call.add_argument("--backend", choices=backends.NAMES)
    call.add_argument(
        "--option", action="append", default=[], metavar="NAME[=VALUE]", help="of tc.Options: tf32, tile=64,64,8"
    )

    command(_check, imports).add_argument("files", metavar="FILE", nargs="+")
    run = command(_run, call)
    run.add_argument("-o", "--output", metavar="OUT.npz", help="save the results, by name")
    run.add_argument("--seed", type=int, default=0, help="of the random data")
    show = command(_show, call)
    show.add_argument("--stage", choices=["inlined", *_VIEWS], default="explain", help="default: explain")
    show.add_argument("--arch", help="the GPU to compile for, which need not be here; default: sm_90")
    tune = command(_tune, call)
    tune.add_argument("--seconds", type=float, default=30, help="to search for; default: 30")
    export = command(_export, call)
    export.add_argument("-o", "--output", metavar="FILE", required=True)
    export.add_argument("--arch", help="the GPU to compile for, which need not be here")
    export.add_argument("--dynamic", action="append", default=[], metavar="SIZE=MOST", help="a size that may change")
    command(_doctor)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    # argparse would take -1e-5 and -inf for options, but not after a space.
    words = sys.argv[1:] if argv is None else argv
    words = [f" {word}" if word.startswith("-") and literals.number(word) is not None else word for word in words]
    parser = _parser()
    request, rest = parser.parse_known_args(words)
    if rest and (not hasattr(request, "arguments") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    # Some arguments may follow options.
    request.arguments = [word.strip() for word in (*getattr(request, "arguments", ()), *rest)]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _reporting(lambda: request.command(request))
    except KeyboardInterrupt:
        return 130


def _reporting(action: Callable[[], int]) -> int:
    """Prints warnings and errors as a compiler does, with no traceback."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", TCWarning)
        warnings.showwarning = lambda message, *where, **more: print(f"warning: {message}", file=sys.stderr)
        try:
            status = action()
            sys.stdout.flush()
            return status
        except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as error:
            print(f"error: {error.filename or 'output'}: {error.strerror or error}", file=sys.stderr)
        except Error as error:
            print(f"error: {error}", file=sys.stderr)
    return 1


def _imports(request: argparse.Namespace) -> list[Program]:
    programs: list[Program] = []
    for path in request.imports:
        programs.append(load(path, programs))
    return programs


def _call(request: argparse.Namespace) -> tuple[Function, list[Any]]:
    imports = _imports(request)
    program = load(request.file, imports)
    try:
        function = program[request.name]
    except KeyError as error:
        raise ArgumentError(f"{request.file}: {error.args[0]}") from None
    return function, literals.arguments(function, request.arguments, [program, *imports])


def _check(request: argparse.Namespace) -> int:
    """Report the errors and warnings that need no shapes."""
    imports = _imports(request)

    def check(path: str) -> int:
        names = list(load(path, imports))
        print(f"{path}: ok ({', '.join(names) or 'no defs'})")
        return 0

    return max([_reporting(functools.partial(check, path)) for path in request.files])


def _run(request: argparse.Namespace) -> int:
    """Call a def, and print or save its results."""
    function, values = _call(request)
    values = literals.drawn(values, abs(request.seed))
    returned = function(*values, backend=request.backend, options=literals.options(request.option))
    arrays = dict(zip(function.results, [returned] if len(function.results) == 1 else returned or ()))
    arrays |= {p.name: value for p, value in zip(function.unit.parameters, values) if p.inout}
    readable = {name: a if DType(a.dtype.name).in_numpy else a.astype(np.float32) for name, a in arrays.items()}
    if request.output:
        _save(Path(request.output), readable)
    for name, array in arrays.items():
        print(f"{name}: {array.dtype.name}{list(array.shape)}")
        if not request.output:
            print(readable[name])
    return 0


def _save(path: Path, arrays: Mapping[str, np.ndarray[Any, Any]]) -> None:
    """Unlike `numpy.savez`, takes any name for an array, and never leaves half a file in the place of an old one."""
    is_device = path.exists() and not path.is_file()
    partial = path if is_device else path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
        if not is_device:
            partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if not is_device:
            partial.unlink(missing_ok=True)


def _show(request: argparse.Namespace) -> int:
    """Print what a def becomes at one stage of compilation."""
    function, values = _call(request)
    if request.stage == "inlined":
        print(function.inlined(*values).rstrip())
        return 0
    needed = {"c": ["cpu"], "cuda": ["cuda", "simulator"], "ptx": ["cuda", "simulator"]}.get(request.stage)
    backend = request.backend or (needed or ["cuda"])[0]
    if needed and backend not in needed:
        raise ArgumentError(f"the {backend} back end has no stage {request.stage}; leave out --backend")
    arch = request.arch or ("sm_90" if backend == "cuda" else None)
    executable = function.compile(*values, backend=backend, arch=arch, options=literals.options(request.option))
    print(_VIEWS[request.stage](executable).rstrip())
    return 0


def _export(request: argparse.Namespace) -> int:
    """Write one file of machine code, which tc.load_executable runs with no compiler."""
    function, values = _call(request)
    most = {name: literals.number(text) or text for name, _, text in (own.partition("=") for own in request.dynamic)}
    settings: dict[str, Any] = {
        "backend": request.backend,
        "arch": request.arch,
        "options": literals.options(request.option),
    }
    settings |= {"dynamic": most} if most else {}
    function.compile(*values, **settings).export(request.output)
    return 0


def _tune(request: argparse.Namespace) -> int:
    """Search for the fastest options, which later calls with these shapes will use."""
    function, values = _call(request)
    values, start = literals.drawn(values, 0), literals.options(request.option)
    print(function.tune(*values, seconds=request.seconds, backend=request.backend, options=start))
    return 0


def _doctor(request: argparse.Namespace) -> int:
    """Try each back end, and say how to fix those that do not work."""
    for finding in doctor.findings():
        detail = finding.detail.replace("\n", "\n" + " " * 17)
        print(f"{finding.subject:<10} {'works' if finding.works else 'no':<5} {detail}", flush=True)
    return 0
