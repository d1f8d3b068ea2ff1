"""Checks and times tc on this machine's GPU, with the packages that are here. Run it again to go on."""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from bench.hardware import machine
from bench.hardware.record import Record
from bench.hardware.steps import STEPS, run_steps


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench.hardware", description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"default: {', '.join(STEPS)}")
    parser.add_argument("--out", type=Path, default=Path("build/hardware.json"), help="the record, which is resumed")
    parser.add_argument("--minutes", type=float, default=9, help="end by then, whatever is running")
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows whose names it is found in")
    parser.add_argument("--retry", action="store_true", help="run the rows that failed again")
    parser.add_argument("--wheels", type=Path, default=Path("build/wheels"), help="for packages that are missing")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """0 if all passed, 1 if something failed, 2 if nothing can run, and 3 if there is more to do."""
    started, parser = time.monotonic(), _parser()
    options = parser.parse_args(argv)
    if unknown := set(options.steps) - STEPS.keys():
        parser.error(f"no such step: {', '.join(sorted(unknown))}; there are {', '.join(STEPS)}")
    steps = [step for name, step in STEPS.items() if name in (options.steps or STEPS)]
    try:
        only = re.compile(options.only)
        record = Record(options.out.resolve())
        machine.prepare(options.wheels.resolve())
        os.chdir(machine.ROOT)
        record.begin_run(machine.describe())
    except (OSError, ValueError, re.error) as error:
        print(f"Cannot start: {error}", file=sys.stderr)
        return 2
    if options.retry:
        record.forget_failures([step.name for step in steps], only)
    # Workers are killed, and so clean up nothing themselves.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as os.environ["TMPDIR"]:
        run_steps(steps, record, started + 60 * options.minutes, only)
    print(record.summary())
    failed, left = (sum(record.counts(step.name, only)[kind] for step in steps) for kind in ("failed", "left"))
    print(f"The record is {record.path}." + " Run this again to go on." * bool(left))
    return 1 if failed else 3 if left else 0


if __name__ == "__main__":
    sys.exit(main())
