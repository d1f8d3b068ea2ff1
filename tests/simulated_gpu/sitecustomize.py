"""With this folder on PYTHONPATH, Python and its children find two GPUs: see tests/runtime/simulated_driver.py."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.runtime.simulated_driver import SimulatedDriver

DRIVER = SimulatedDriver()
