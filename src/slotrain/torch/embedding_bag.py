"""The module that users see."""

import contextlib
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.distributed.algorithms.join import Joinable, JoinHook

from slotrain._settings import validated
from slotrain.errors import InputError, suggest
from slotrain.pserver.config import StoreConfig, TableConfig, TableSettings, Tls
from slotrain.pserver.parameters import Place
from slotrain.pserver.snapshots.loading import Loaded
from slotrain.pserver.table.records import TableStats
from slotrain.torch.autograd import Gathering, Pooled
from slotrain.torch.bags import BagFormat
from slotrain.torch.checks import GRADIENT_MAX, load_checks, scale_gradients
from slotrain.torch.pooling import Gradient, Pooling
from slotrain.torch.tables import Tables


class EmbeddingBag(torch.nn.Module, Joinable):
    """Sums or means of rows, from tables that take any 64-bit key. See docs/pytorch.md.

    The rows are no parameters. Their own optimizer takes a step as each backward pass ends.
    """

    def __init__(
        self,
        tables: int | Mapping[str, int] | Sequence[TableConfig],
        *,
        features: Sequence[str] | None = None,
        mode: Literal["sum", "mean"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        settings: TableSettings | Mapping[str, Any] | None = None,
        seed: int = 0,
        persistent: bool = True,
        servers: Sequence[str] = (),
        token: str | None = None,
        tls: Tls | None = None,
        timeout_s: float = 300.0,
        process_group: Any = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        Joinable.__init__(self)
        given = {"tables": _table_configs(tables, settings), "seed": seed, "timeout_s": timeout_s}
        config = validated(StoreConfig, given)
        table_of_feature = _table_numbers(config, features)
        if mode not in ("sum", "mean"):
            raise InputError(f"mode must be sum or mean, not {mode!r}")
        if padding_idx is not None:
            if not (isinstance(padding_idx, Integral) and -(2**63) <= padding_idx < 2**64):
                raise InputError(f"padding_idx must be a key of 64 bits, not {padding_idx!r}")
            padding_idx = int(padding_idx)
        #: Multiplies every table's learning rate.
        self.lr_scale = 1.0
        #: What the loss was multiplied by, as by a GradScaler.
        self.loss_scale: float | None = None
        # It stands for the rows wherever PyTorch freezes, moves or casts parameters.
        self._anchor = torch.nn.Parameter(torch.zeros(1))
        self._format = BagFormat(len(table_of_feature), bool(include_last_offset), padding_idx)
        widths = [table.width for table in config.tables]
        self._pooling = Pooling(widths, table_of_feature, mode == "mean")
        self._tables = Tables(config, servers, token, tls, process_group)
        self._gathering, self._lock = Gathering(), threading.Lock()
        self._mode, self._persistent, self._syncs = mode, persistent, True
        self._divides_by_all = True
        load_checks()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """[rows, the features' widths together]"""
        # Only torch.export comes here while compiling.
        if torch.jit.is_tracing() or torch.compiler.is_compiling():  # type: ignore[attr-defined, no-untyped-call]
            raise InputError(
                "an EmbeddingBag cannot be traced or exported, only a network above it"
            )
        anchor = self._anchor
        if trains := self.training and torch.is_grad_enabled() and anchor.requires_grad:
            self._check_training()
        bags = self._format.read(input, offsets, per_sample_weights)
        with self._lock:
            lookup = self._pooling.lookup(bags)
            rows = self._tables.pull(lookup.distinct, trains)
        receive = self._gathering.receiver(anchor, self._end_pass) if trains else None
        out: Tensor = Pooled.apply(  # type: ignore[no-untyped-call]
            anchor if trains else None, bags.weights, rows, lookup, receive
        )
        return out.to(anchor)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes within only add up gradients. The next one outside applies them all."""
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before

    def save(self, folder: Place, parent: Place | None = None) -> None:
        """Write a snapshot to a path or URL, or with a `parent` only what differs from that."""
        with self._lock:
            self._tables.save(folder, parent)

    def load(self, folder: Place, *, strict: bool = True) -> Loaded:
        """Replace the tables by a snapshot's, matched by name. If `strict`, it must have all."""
        with self._lock:
            self._gathering.held.clear()
            return self._tables.load(folder, strict)

    def stats(self) -> dict[str, TableStats]:
        return self._tables.parameters.stats()

    def close(self) -> None:
        """Free embedded tables, or hang up on servers, which keep theirs."""
        with self._lock:
            self._tables.close()

    def extra_repr(self) -> str:
        widths = {table.name: table.width for table in self._tables.config.tables}
        return f"{widths}, mode={self._mode!r}"

    def _check_training(self) -> None:
        self._tables.check_ranks()
        if self._join_config.enable and self._join_config.is_first_joinable:
            raise InputError("give Join the DistributedDataParallel first, then the EmbeddingBag")
        device = self._anchor.device.type
        if (
            self.loss_scale is None
            and torch.is_autocast_enabled(device)
            and torch.get_autocast_dtype(device) == torch.float16
        ):
            raise InputError(
                "no GradScaler can unscale the rows' gradients, so under float16 autocast set the"
                " EmbeddingBag's loss_scale to scaler.get_scale() in each step, or else to 1"
            )

    def _end_pass(self) -> None:
        parts: list[Gradient] = []
        if self._syncs:
            parts, self._gathering.held = self._gathering.held, []
        self._step(parts)

    def _step(self, parts: Sequence[Gradient]) -> None:
        """Under `Join`, a rank whose data has ended has no parts, but shares the others' step."""
        applies = bool(parts)
        lr_scale, divisor = float(self.lr_scale), float(self._tables.ranks.count)
        if self._join_config.enable:
            active, lr_scales = self._tables.ranks.sums(applies, applies * lr_scale)
            applies, lr_scale = active > 0, lr_scales / max(active, 1)
            divisor = divisor if self._divides_by_all else active
        if not applies:
            return
        loss_scale = 1.0 if self.loss_scale is None else float(self.loss_scale)
        if not 0 < loss_scale < math.inf:
            raise InputError(f"loss_scale is {loss_scale}, not a finite number above 0")
        with self._lock:
            total = self._pooling.total(parts)
            # The ranks' gradients are averaged, as DistributedDataParallel does with the others.
            is_sound = scale_gradients(total.floats, np.float32(1 / (divisor * loss_scale)))
            self._tables.push(total if is_sound else self._pooling.total([]), lr_scale)
            total.of.shows.fill(0)  # A second pass over the same graph is no new sighting.
        if not is_sound and self.loss_scale in (None, 1):  # A GradScaler overflows on purpose.
            cause = f"a gradient of the rows is not finite, or is above {GRADIENT_MAX:g}"
            warnings.warn(f"{cause}, so all of this step's were dropped", RuntimeWarning, 1)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        self._divides_by_all = kwargs.get("divide_by_initial_world_size", True)
        return _Shadow(lambda: self._step([]))

    @property
    def join_device(self) -> torch.device:
        return self._anchor.device

    @property
    def join_process_group(self) -> Any:
        return self._tables.group or torch.distributed.group.WORLD

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._persistent:
            with self._lock:
                destination[f"{prefix}rows"] = self._tables.packed()

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = f"{prefix}rows"
        others = {name: value for name, value in state_dict.items() if name != key}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if key in state_dict:
            with self._lock:
                self._gathering.held.clear()
                loaded = self._tables.unpack(state_dict[key])
            missing_keys += [f"{key}.{name}" for name in loaded.new]
            unexpected_keys += [f"{key}.{name}" for name in loaded.dropped]
        elif self._persistent:
            missing_keys.append(key)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lock": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_lock": threading.Lock()})  # type: ignore[no-untyped-call]
        load_checks()


class _Shadow(JoinHook):
    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step

    def main_hook(self) -> None:
        self._step()


def _table_configs(tables: Any, settings: Any) -> list[Any]:
    if isinstance(tables, Integral):
        tables = {"embedding": tables}
    if isinstance(tables, Mapping) and tables:
        shared = validated(TableSettings, {} if settings is None else settings, "settings")
        given = ({"name": name, "width": tables[name], "settings": shared} for name in tables)
        return [validated(TableConfig, one, f"table {one['name']}") for one in given]
    if not (isinstance(tables, list | tuple) and {type(one) for one in tables} == {TableConfig}):
        raise InputError("tables must be a width, widths by name, or a list of TableConfig")
    if settings is not None:
        raise InputError("each TableConfig has settings of its own, so give no others")
    return list(tables)


def _table_numbers(config: StoreConfig, features: Sequence[str] | None) -> list[int]:
    numbers = {table.name: number for number, table in enumerate(config.tables)}
    if features is None:
        return list(numbers.values())
    if isinstance(features, str) or not features:
        raise InputError("features must be a list with the name of each feature's table")
    for name in features:
        if name not in numbers:
            raise InputError(f"features: there is no table {name}; {suggest(str(name), numbers)}")
    return [numbers[name] for name in features]
