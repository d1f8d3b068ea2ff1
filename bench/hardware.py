"""Everything that needs a GPU, in one command: `python -m bench.hardware [arguments of python -m bench]`.

The tests marked `gpu` include side streams and graph capture. They run plainly and then under compute-sanitizer.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys

import torch

TESTS = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]


def main() -> int:
    if not torch.cuda.is_available():
        print("PyTorch sees no GPU. Install its CUDA build, and check the driver with `tc doctor`.", file=sys.stderr)
        return 2
    steps = {"GPU tests": TESTS}
    for tool in ("memcheck", "racecheck"):
        steps[tool] = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *TESTS, "-k", "not capture"]
    steps["call cost"] = [sys.executable, "-m", "bench.call_cost"]
    steps["benchmark"] = [sys.executable, "-m", "bench", "--device", "cuda", *sys.argv[1:]]
    verdicts = {}
    for name, command in steps.items():
        print(f"== {name}", flush=True)
        if shutil.which(command[0]) is None:
            verdicts[name] = f"not run: {command[0]} is not on PATH"
            continue
        # PyTorch's pool would hide an access that leaves one tensor for another.
        unpooled = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {}
        verdicts[name] = "failed" if subprocess.run(command, env=os.environ | unpooled).returncode else "passed"
    print(*(f"{name}: {verdict}" for name, verdict in verdicts.items()), sep="\n")
    return int(set(verdicts.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
