"""What a wheel holds is listed by hand in setup.cfg, so check that the list is whole."""

import configparser
from pathlib import Path

ROOT = Path(__file__).parent.parent
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")


def test_every_package_is_listed():
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("tc/**/__init__.py")}
    assert found <= set(SETUP["options"]["packages"].split())


def test_every_data_file_is_listed():
    patterns = [p.strip() for value in SETUP["options.package_data"].values() for p in value.split(",")]
    for folder in (ROOT / "kernels", ROOT / "stdlib"):
        listed = {path for pattern in patterns for path in folder.glob(pattern)}
        assert listed == {path for path in folder.rglob("*") if path.is_file()}
