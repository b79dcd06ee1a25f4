import os
import signal
import threading
from typing import Annotated

import typer

from slotrain.pserver import TOKEN_VARIABLE
from slotrain.trainer.cli import terminal


def pserver(
    host: Annotated[
        str, typer.Option(help=f"Any but loopback needs a token in {TOKEN_VARIABLE}.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 7370,
    memory_gb: Annotated[
        float | None, typer.Option(help="The tables' budget. At most 80% of the machine's memory.")
    ] = None,
    disk: Annotated[
        str | None, typer.Option(help="A folder on a local disk, for rows beyond the budget.")
    ] = None,
    tls_certificate: Annotated[str | None, typer.Option(help="A PEM certificate chain.")] = None,
    tls_key: Annotated[str | None, typer.Option(help="Its private key, as a PEM file.")] = None,
) -> None:
    """Run one parameter server until it is interrupted. It prints its address when it is ready."""
    from slotrain.pserver.config import Tls
    from slotrain.pserver.rpc.server import Server
    from slotrain.pserver.table.channel import stage_kernel
    from slotrain.pserver.table.partition import exchange_kernel

    if memory_gb is not None and not 0 < memory_gb < 2**30:
        raise typer.BadParameter("it must be a number above 0", param_hint="--memory-gb")
    budget_bytes = None if memory_gb is None else max(round(memory_gb * 2**30), 1)
    plain = tls_certificate is None and tls_key is None
    tls = None if plain else Tls(certificate=tls_certificate, key=tls_key)
    with Server(host, port, os.environ.get(TOKEN_VARIABLE), tls, budget_bytes, disk) as server:
        with terminal.noting_compilation():
            stage_kernel()
            exchange_kernel()
        stopping = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopping.set())
        print(server.address, flush=True)
        # A signal may land on one of gRPC's threads, which would not end an endless wait.
        while not stopping.wait(0.2):
            pass
