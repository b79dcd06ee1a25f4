"""The `slotrain` command. Each subcommand is the one function of its file."""

import atexit
import gc
import os
import signal
import sys
import threading
from typing import Annotated

import typer

import slotrain
from slotrain._memory import explaining_memory, spare_addresses
from slotrain.errors import InputError, SlotrainError
from slotrain.trainer.cli import terminal
from slotrain.trainer.cli.check import check
from slotrain.trainer.cli.compare import CompareCommand, compare
from slotrain.trainer.cli.compile import compile_kernels
from slotrain.trainer.cli.evaluate import evaluate
from slotrain.trainer.cli.export import export
from slotrain.trainer.cli.import_paddle import import_paddle
from slotrain.trainer.cli.init import init
from slotrain.trainer.cli.inspect import inspect
from slotrain.trainer.cli.options import Command
from slotrain.trainer.cli.predict import predict
from slotrain.trainer.cli.pserver import pserver
from slotrain.trainer.cli.serve import serve
from slotrain.trainer.cli.shrink import shrink
from slotrain.trainer.cli.synth import synth
from slotrain.trainer.cli.train import train

app = typer.Typer(
    help="Train click-through-rate models, on one machine or on a Ray cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=Command)(init)
app.command(cls=Command)(check)
app.command(cls=Command)(train)
app.command("eval", cls=Command)(evaluate)
app.command(cls=CompareCommand)(compare)
app.command(cls=Command)(predict)
app.command(cls=Command)(serve)
app.command(cls=Command)(export)
app.command(cls=Command)(shrink)
app.command(cls=Command)(inspect)
app.command(cls=Command)(synth)
app.command(cls=Command)(import_paddle)
app.command(cls=Command)(pserver)
app.command("compile", cls=Command)(compile_kernels)


@app.callback(invoke_without_command=True)
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"slotrain {slotrain.__version__}")
        raise typer.Exit
    spare_addresses()


def _interrupt_again(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops an interrupt that lands in a finalizer, or in a callback from C."""
    if lost.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(lost)
        return
    # It must come after this hook, which would drop it too.
    again = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM))
    again.daemon = True
    again.start()


def main() -> None:
    # As with Ctrl-C, a command then removes what it has half written. `nohup` is respected.
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    sys.unraisablehook = _interrupt_again
    # On its way out, Python would search all of numba's objects for garbage, several times over.
    atexit.register(gc.freeze)
    terminal.show_log()
    try:
        with explaining_memory():
            app(prog_name="slotrain")
    except SlotrainError as error:
        terminal.say(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as ending:
        if ending.code != 130:
            raise
        terminal.say("interrupted")
        sys.exit(1)
