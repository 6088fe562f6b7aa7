import pytest
from support.text import Driver


@pytest.fixture
def driver():
    with Driver() as running:
        yield running
