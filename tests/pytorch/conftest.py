import contextlib

import pytest
import torch

from slotrain.pserver.rpc.server import Server


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def start_servers():
    """The addresses of so many real gRPC servers."""
    with contextlib.ExitStack() as stack:
        yield lambda count, **options: [
            stack.enter_context(Server(**options)).address for _ in range(count)
        ]
