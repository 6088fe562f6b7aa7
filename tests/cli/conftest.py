import pytest
from support.local_runs import write_inputs


@pytest.fixture
def tiny_inputs(tmp_path):
    write_inputs(tmp_path)
