"""The kernel of each class under compute-sanitizer: all for their accesses, and for races those that share memory."""

from __future__ import annotations

import shutil
import subprocess
import sys
from multiprocessing.connection import Connection

from bench import workers
from bench.hardware.kernels import PROBES

_SHARING = "transpose rows float_product small_chain mma_product mma_attention wgmma_product wgmma_attention"
_FOUND = 86  # the exit status that tells a finding from a wrong result


def _check(name: str) -> workers.Row:
    tool, probe = name.split()
    if not (program := shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")):
        return {"skipped": "compute-sanitizer is not on PATH"}
    # The libraries probe the driver with calls that are meant to fail.
    settings = ["--tool", tool, "--error-exitcode", str(_FOUND), "--report-api-errors", "no"]
    command = [program, *settings, sys.executable, "-m", "bench.hardware.kernels", probe]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if "Device not supported" in done.stdout:
        return {"skipped": "compute-sanitizer does not support this device"}
    return {"error": f"status {done.returncode}: {done.stdout[:3000]}", "healthy": True} if done.returncode else {}


def work(channel: Connection) -> None:
    names = [*(f"memcheck {name}" for name in PROBES), *(f"racecheck {name}" for name in _SHARING.split())]
    workers.serve(channel, names, _check)
