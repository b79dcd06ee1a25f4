"""A module's tables: their store, their steps, and their rows as files or as one tensor."""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from slotrain._native import F32
from slotrain._storage import Folder
from slotrain.errors import InputError
from slotrain.pserver import TOKEN_VARIABLE
from slotrain.pserver.config import StoreConfig, Tls
from slotrain.pserver.embedded import EmbeddedParameters
from slotrain.pserver.faults import DeadlineError, OutOfTurnError
from slotrain.pserver.parameters import Parameters, Place
from slotrain.pserver.snapshots.loading import Loaded
from slotrain.pserver.snapshots.manifest import Manifest
from slotrain.pserver.store import Pull, Push, PushId
from slotrain.torch.pooling import Distinct, Gradient
from slotrain.torch.ranks import Ranks, ranks_in


class Tables:
    """They serve one thread at a time."""

    def __init__(
        self,
        config: StoreConfig,
        servers: Sequence[str] = (),
        token: str | None = None,
        tls: Tls | None = None,
        group: Any = None,
    ) -> None:
        self.ranks, self.group, self._on_servers = Ranks(), group, bool(servers)
        self._open: Parameters | None
        if servers:
            from slotrain.pserver.rpc.client import RemoteParameters  # gRPC is slow to import.

            self.ranks.meet(group, config.timeout_s)
            config = config.model_copy(update={"workers": self.ranks.count})
            token = token or os.environ.get(TOKEN_VARIABLE)
            self._open = RemoteParameters(config, servers, token, tls)
        else:
            self._open = EmbeddedParameters(config)
        self.config, self._store = config, self._open.connect_team(1).stores[0]
        self._next: PushId | None = None

    @property
    def parameters(self) -> Parameters:
        if self._open is None:
            raise InputError("this EmbeddingBag was closed")
        return self._open

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
            self._open = None

    def check_ranks(self) -> None:
        if (count := ranks_in(self.group)) == self.ranks.count:
            return
        if self._on_servers:
            raise InputError(
                f"this EmbeddingBag was made for {self.ranks.count} rank(s), and there are now"
                f" {count}; make it after init_process_group"
            )
        raise InputError(
            f"each of the {count} ranks would train embedded tables of its own; give `servers`, or"
            " for separate models a `process_group` of this rank alone"
        )

    def pull(self, distinct: Distinct, training: bool) -> F32:
        rows = np.empty(distinct.row_starts[-1], np.float32)
        self._exchange(None, Pull(distinct.keys, rows, training))
        return rows

    def push(self, gradient: Gradient, lr_scale: float) -> None:
        """This rank's part of a step. It returns when the whole step is applied."""
        if self._next is None:
            self._next = PushId(self.ranks.once("train", self._take_over), 0, self.ranks.number)
        keys, shows = gradient.of.keys, gradient.of.shows
        clicks = np.zeros(len(shows), np.float32)
        push = Push(self._next, keys, gradient.floats, shows, clicks, lr_scale)
        try:
            self._exchange(push, None)
        except OutOfTurnError as error:
            cause = "has another EmbeddingBag or program begun to train on these servers?"
            raise OutOfTurnError(f"{error}; {cause}") from None
        except DeadlineError as error:
            remedy = "every rank must use the tables in each step, or else be in `Join([ddp, bag])`"
            raise DeadlineError(f"{error}; {remedy}") from None
        self._next = self._next._replace(step=self._next.step + 1)

    def _take_over(self) -> int:
        """An earlier trainer is refused from now on, or one's steps would pass for repeats."""
        generation = time.time_ns()
        self.parameters.start_at(generation, 0)
        return generation

    def _exchange(self, push: Push | None, pull: Pull | None) -> None:
        _ = self.parameters  # A closed embedded store would serve empty tables.
        self._store.exchange(push, pull).wait()

    def save(self, folder: Place, parent: Place | None) -> None:
        if self.ranks.number:
            raise InputError("the ranks share these tables, so only rank 0 saves them")
        self.parameters.save(folder, parent)

    def load(self, folder: Place, strict: bool) -> Loaded:
        def work() -> Loaded:
            saved = [table.name for table in Manifest.read(Folder(folder)).tables]
            lacking = [table.name for table in self.config.tables if table.name not in saved]
            if strict and lacking:
                raise InputError(
                    f"{Folder(folder)} has no table {lacking[0]}, only {', '.join(saved)};"
                    " strict=False would start it empty"
                )
            return self.parameters.load(folder)

        self._next = None
        return self.ranks.once("load the tables", work)

    def packed(self) -> torch.Tensor:
        """The files of a snapshot, as bytes. Any ranks may ask at once."""
        with tempfile.TemporaryDirectory() as folder:
            self.parameters.save_while_idle(folder)
            files = {
                path.name: torch.from_numpy(np.fromfile(path, np.uint8))
                for path in Path(folder).iterdir()
            }
        return torch.frombuffer(bytearray(safetensors.torch.save(files)), dtype=torch.uint8)

    def unpack(self, packed: torch.Tensor) -> Loaded:
        def work() -> Loaded:
            try:
                files = safetensors.torch.load(packed.numpy(force=True).tobytes())
            except safetensors.SafetensorError as error:
                raise InputError(f"the rows in the state dict are damaged: {error}") from None
            with tempfile.TemporaryDirectory() as folder:
                for name, content in files.items():
                    Path(folder, Path(name).name).write_bytes(content.numpy().data)
                return self.parameters.load(folder)

        self._next = None
        return self.ranks.once("load the state dict", work)

    def __getstate__(self) -> tuple[StoreConfig, torch.Tensor]:
        if self._on_servers:
            raise InputError(
                "an EmbeddingBag on servers cannot be copied or pickled, as the copy would share"
                " its rows; use `save` or `state_dict`"
            )
        return self.config, self.packed()

    def __setstate__(self, state: tuple[StoreConfig, torch.Tensor]) -> None:
        Tables.__init__(self, state[0])
        self.unpack(state[1])
