import pytest

from tc.api import records


@pytest.fixture(autouse=True)
def tuning_folder(tmp_path, monkeypatch):
    """Kernels stay in the suite's cache, but no test sees the records of another."""
    monkeypatch.setattr(records, "FOLDER", str(tmp_path / "tuning"))
    return tmp_path / "tuning"
