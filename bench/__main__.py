"""Runs the workloads beside PyTorch eager, torch.compile and a plain copy, checking results first.

Each row is saved as it is measured, so a run that is cut short goes on with --resume.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from bench import report
from bench.catalogue import WORKLOADS, workloads_for
from bench.workers import Worker


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads or kinds; default: all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="for DEVICE.json, .md and .png")
    parser.add_argument("--resume", action="store_true", help="keep the rows already measured")
    parser.add_argument("--minutes", type=float, default=7, help="start no workload after this long")
    parser.add_argument("--seconds", type=float, default=0.6, help="to spend on each timing")
    parser.add_argument("--patience", type=float, default=180, help="seconds after which a workload has failed")
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes most of the time"
    )
    options = parser.parse_args(argv)
    if unknown := set(options.names) - WORKLOADS.keys() - {w.kind for w in WORKLOADS.values()}:
        parser.error(f"no such workload or kind: {', '.join(sorted(unknown))}; there are {', '.join(WORKLOADS)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; use --device cpu")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = _arguments(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    saved = options.out / f"{options.device}.json"
    rows = json.loads(saved.read_text()) if options.resume and saved.exists() else {}
    chosen = [
        w.name for w in workloads_for(options.device) if not options.names or {w.name, w.kind} & set(options.names)
    ]
    pending = [name for name in chosen if "kernel" not in rows.get(name, {})]
    deadline = time.monotonic() + 60 * options.minutes
    with tempfile.TemporaryDirectory() as cache:
        worker = Worker(
            "bench.measure", options.device, options.seconds, [] if options.no_compile else ["compiled"], cache
        )
        try:
            for number, name in enumerate(pending):
                if time.monotonic() > deadline:
                    print(f"Out of time with {len(pending) - number} to go; run again with --resume.", file=sys.stderr)
                    break
                rows[name] = worker.row(name, options.patience)
                saved.write_text(json.dumps(rows, indent=1))
                print(f"[{number + 1}/{len(pending)}] {report.line(name, rows[name])}", file=sys.stderr, flush=True)
        finally:
            worker.close()
    saved.with_suffix(".md").write_text(table := report.table(rows), encoding="utf-8")
    print(table)
    if any("error" not in row for row in rows.values()):
        report.chart(rows, saved.with_suffix(".png"))
    return int(any("error" in row for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
