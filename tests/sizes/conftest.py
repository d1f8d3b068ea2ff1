import pytest


@pytest.fixture(autouse=True)
def classes_of_sizes(monkeypatch):
    monkeypatch.delenv("TC_EXACT_SIZES", raising=False)
