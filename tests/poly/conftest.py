import pytest

from tests.poly.enumeration import Draw


@pytest.fixture
def draws():
    return map(Draw, range(40))
