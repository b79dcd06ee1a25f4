"""Embedded tables that hold, for a while, records which live on servers.

Only the tables' one writer may borrow. It runs the servers' own code on their own records, so the
model has the same bits, and no step waits for the wire.
"""

from typing import TYPE_CHECKING

import numpy as np

from slotrain.pserver.embedded import EmbeddedParameters
from slotrain.pserver.kernels import loans
from slotrain.pserver.store import Keys, Pull, Push, PushId
from slotrain.pserver.table.checks import NO_FLOATS
from slotrain.pserver.table.partition import StoreStats

if TYPE_CHECKING:
    from slotrain.pserver.rpc.client import RemoteParameters

_NO_EVICTION = {"max_unseen_steps": None, "min_score": 0.0, "max_keys": None}
_SPARE_BYTES = 1 << 30


class BorrowedParameters(EmbeddedParameters):
    """`begin`, `borrow` each step's keys before it is trained, and `give_back`.

    Its tables count as admitted only the rows that the servers have yet to see.
    """

    def __init__(self, lender: "RemoteParameters") -> None:
        # Eviction is the servers' business, and so is the budget, which here only bounds addresses.
        budget = lender.config.budget_bytes and lender.config.budget_bytes + _SPARE_BYTES
        tables = tuple(
            table.model_copy(update={"settings": table.settings.model_copy(update=_NO_EVICTION)})
            for table in lender.config.tables
        )
        own = {"tables": tables, "budget_bytes": budget, "disk": None}
        super().__init__(lender.config.model_copy(update=own))
        self._lender, self._store = lender, lender.connect_records().stores[0]
        self._periods = lender.config.sweep_periods
        self._channel = self._partition.channel(records=True)
        #: Each call's keys, with the step before which they and the earlier ones suffice.
        self._loans: list[tuple[Keys, int]] = []
        self._generation = self._first = self._offset = 0
        #: By table.
        self.record_bytes = [4 * floats for floats in self._channel.shapes.widths]

    def begin(self, generation: int, step: int) -> None:
        steps = self._lender.steps()
        self._generation, self._first, self._offset = generation, step, steps - step
        self._partition.clear(StoreStats(steps, []))
        self.start_at(generation, step)
        if self.config.mode == "async":
            self.set_dense(self._lender.get_dense())

    def sweeps_before(self, step: int) -> bool:
        """Whether every record must then be back on the servers."""
        return any((step + self._offset) % period == 0 for period in self._periods)

    def borrow(self, keys: Keys, stop: int) -> None:
        """None of them may be here yet. Workers may meanwhile train the steps before."""
        pull = self._staged(keys)
        self._store.exchange(None, pull).wait()
        self._partition.tables.move_records(self._channel, loans.BORROW)
        self._loans.append((keys, stop))

    def give_back(self, stop: int) -> None:
        """The steps before `stop` have been trained, and none is in flight."""
        first, pending = self._first, None
        for keys, end in self._loans:
            if first >= stop:
                break
            records = self._staged(keys).rows
            self._partition.tables.move_records(self._channel, loans.READ)
            push = Push(PushId(self._generation, first, 0), keys, records, NO_FLOATS, NO_FLOATS)
            if pending:
                pending.wait()
            pending, first = self._store.exchange(push, None, min(end, stop) - first), end
        if pending:
            pending.wait()
        if self.config.mode == "async":
            self._lender.set_dense(self.get_dense())
        self._loans = []
        self.clear()

    def abort(self, reason: str) -> None:
        """It also hangs up on the servers, so it is for good."""
        super().abort(reason)
        self._lender.close()

    def _staged(self, keys: Keys) -> Pull:
        records = np.empty(self._channel.shapes.measure(keys)[1], np.float32)
        self._channel.stage(None, pull := Pull(keys, records, training=False))
        return pull
