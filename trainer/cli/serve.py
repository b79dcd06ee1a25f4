from importlib.util import find_spec
from typing import Annotated

import typer

from slotrain.errors import SlotrainError
from slotrain.pserver import TOKEN_VARIABLE

_EXTRA = "httptools", "orjson", "prometheus_client", "starlette", "uvicorn", "uvloop"


def serve(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A saved model, or a run's output to follow."),
    ],
    host: Annotated[
        str, typer.Option(help=f"Any but loopback needs a token in {TOKEN_VARIABLE}.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    processes: Annotated[
        int, typer.Option(min=1, max=256, help="Each scores on one core. They share the tables.")
    ] = 1,
) -> None:
    """Score requests over HTTP until it is interrupted. It prints its URL when it is ready."""
    if not all(map(find_spec, _EXTRA)):
        raise SlotrainError("serve needs: pip install 'slotrain[serve]'")
    from slotrain.trainer.server import supervisor

    supervisor.serve(model, host, port, processes, lambda url: print(url, flush=True))
