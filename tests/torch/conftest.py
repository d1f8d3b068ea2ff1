from tests.api.conftest import python, start

__all__ = ["python", "start"]
