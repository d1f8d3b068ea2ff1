"""A step whose rows do what their names say."""

import os
import subprocess
import time
from pathlib import Path

from bench import workers


def answer(name):
    with open(os.environ["PLANTED_LOG"], "a") as log:
        log.write(f"{name}\n")
    if name == "hangs":
        Path(os.environ["PLANTED_LOG"]).with_name("child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)
    if name == "crashes":
        os._exit(1)
    if name == "raises":
        raise ValueError("wrong result")
    return {}


def work(channel):
    workers.serve(channel, os.environ["PLANTED_ROWS"].split(), answer)
