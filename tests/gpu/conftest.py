import shutil
import sys

import pytest

from slotrain._native.cuda.device import count_gpus
from slotrain.errors import InputError
from tests.gpu.stand_in import MODULES, StandIn


@pytest.fixture
def stand_in(monkeypatch):
    """Two GPUs, played by the host."""
    if not shutil.which("g++"):
        pytest.skip("the stand-in for a GPU needs g++")
    machine = StandIn()
    for name in MODULES:
        monkeypatch.setitem(sys.modules, name, machine)
    return machine


@pytest.fixture
def real_gpu():
    try:
        count_gpus()
    except InputError as missing:
        pytest.skip(str(missing))


@pytest.fixture(params=["stand_in", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def gpu(request):
    """A test that takes this runs on the stand-in, and again on a device where there is one."""
    request.getfixturevalue(request.param)


def pytest_collection_modifyitems(items):
    # One process compiles the kernels for all.
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.xdist_group("gpu"))
