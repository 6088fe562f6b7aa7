import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support.programs import Braise  # noqa: E402

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture
def braise(tmp_path):
    """The real program, working in this test's own folder."""
    return Braise(tmp_path)


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("BRAISE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("BRAISE_TEST_DATA does not name the folder of outside test data")
    return Path(folder).resolve()
