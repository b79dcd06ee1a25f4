"""The processes of `torch.distributed` that share some tables."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from slotrain.errors import InputError, SlotrainError

Result = TypeVar("Result")


def ranks_in(group: Any) -> int:
    """None stands for all ranks."""
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


class Ranks:
    """This process alone, until it `meet`s others. All of them then make the same calls."""

    def __init__(self) -> None:
        self.number, self.count = 0, 1

    def meet(self, group: Any, timeout_s: float) -> None:
        if (count := ranks_in(group)) < 0:
            raise InputError("this rank is not in process_group")
        if count > 1:
            self.number, self.count = dist.get_rank(group), count
            self._members = dist.get_process_group_ranks(group or dist.group.WORLD)
            timeout = datetime.timedelta(seconds=timeout_s)
            # A group of our own, whose calls cannot cross those of DistributedDataParallel.
            with _explained("make the EmbeddingBag"):
                self._group = dist.new_group(
                    self._members, timeout, "gloo", use_local_synchronization=group is not None
                )

    def once(self, verb: str, work: Callable[[], Result]) -> Result:
        """When all have come, rank 0 does the work. All get its result, or its fault."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        with _explained(verb):
            dist.barrier(self._group)
        try:
            if self.number == 0:
                outcome = [work()]
        except SlotrainError as fault:
            outcome = [fault]
        with _explained(verb):
            dist.broadcast_object_list(outcome, self._members[0], self._group)
        if isinstance(outcome[0], SlotrainError):
            raise outcome[0]
        return outcome[0]  # type: ignore[no-any-return]

    def sums(self, *values: float) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self.count > 1:
            with _explained("use the tables in each step"):
                dist.all_reduce(totals, group=self._group)
        return totals.tolist()


@contextlib.contextmanager
def _explained(verb: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise SlotrainError(f"every rank must {verb}, but one is late or lost: {error}") from None
