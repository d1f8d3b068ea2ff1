"""Makes a bare checkout runnable with no network, and says what it runs on."""

from __future__ import annotations

import configparser
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

from bench.workers import Row, Worker

ROOT = Path(__file__).resolve().parents[2]
_REPORTED = re.compile(r"cupy|cuda.(bindings|toolkit)|nvidia.cuda.nvrtc|(torch|triton|pytest|hypothesis)$")


def _required() -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return re.findall(r"^\w+", setup["options"]["install_requires"], re.MULTILINE)


def prepare(wheels: Path) -> None:
    """Puts the checkout on the path of every child, and with it the packages of `wheels` that the machine lacks."""
    site = wheels / f"installed-{sys.implementation.cache_tag}"
    sys.path[:0] = [str(ROOT), str(site)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(site), os.environ.get("PYTHONPATH")]))
    if missing := [name for name in _required() if not importlib.util.find_spec(name)]:
        install = ["install", "-q", "--no-index", "--no-deps", "--find-links", str(wheels), "--target", str(site)]
        done = subprocess.run([sys.executable, "-m", "pip", *install, *missing], capture_output=True, text=True)
        if done.returncode:
            version = "{}.{}".format(*sys.version_info)
            raise OSError(
                f"this Python lacks {', '.join(missing)}, and pip cannot install them from {wheels}. Where there is a "
                f"network, run `make wheels PYTHON_VERSION={version}`, and bring build/wheels here.\n{done.stderr}"
            )
        importlib.invalidate_caches()


def describe() -> Row:
    """Raises `OSError` with the remedy if there is no GPU to use."""
    worker = Worker(__name__)
    gpu = worker.start(120)
    worker.close()
    if "error" in gpu:
        raise OSError(gpu["error"])
    required = {name.replace("_", "-") for name in _required()}
    installed = {d.name.lower().replace("_", "-"): d.version for d in list(importlib.metadata.distributions())[::-1]}
    source = hashlib.sha256()
    for path in sorted(path for folder in ("tc", "kernels", "stdlib") for path in (ROOT / folder).rglob("*.*")):
        source.update(b"" if path.suffix == ".pyc" else path.read_bytes())
    return {
        "date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        **gpu,
        "nvidia-smi": _output("nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"),
        "commit": _output("git", "describe", "--always", "--dirty"),
        "source": source.hexdigest()[:16],  # a copy of the tree may have no history
        "python": platform.python_version(),
        "packages": {name: v for name, v in sorted(installed.items()) if name in required or _REPORTED.match(name)},
    }


def _output(*command: str) -> str | None:
    if shutil.which(command[0]) is None:
        return None
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=30).stdout.strip() or None


def work(channel: Connection) -> None:
    """In a child, so that the parent holds no context."""
    from tc.runtime import cuda, nvrtc

    gpu = cuda.target(None)
    channel.send({"arch": gpu.arch, "multiprocessors": gpu.multiprocessors, "nvrtc": nvrtc.version()})
