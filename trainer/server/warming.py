"""Loads the server's own kernels. It needs none of the extra's packages."""

from slotrain.trainer.server.elements import elements_in
from slotrain.trainer.server.skimming import skimmed


def warm_up_server() -> None:
    skimmed(b"")
    elements_in(bytes(4))
