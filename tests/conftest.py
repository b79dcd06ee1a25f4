import os
from pathlib import Path

import pytest

# Nothing that a test starts may report usage or ask a cloud's metadata address.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session")
def real_data():
    """Third parties' click data, which cannot ship with the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the third-party data sets are not on this machine")
    return folder


@pytest.fixture(scope="session")
def ray_cluster():
    """One private Ray for all tests of this process, since starting one takes seconds."""
    from slotrain.trainer.cluster.connection import connected

    with connected():
        yield
