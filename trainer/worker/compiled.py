"""On a CPU with embedded tables, most steps of a run need no Python, and so no GIL."""

import functools
from collections.abc import Iterator
from typing import cast

import numpy as np

from slotrain._native import F32, I64, code_address
from slotrain.dataset.epoch.split import Step
from slotrain.pserver.embedded import EmbeddedStore
from slotrain.pserver.kernels.order import WAITING
from slotrain.pserver.store import PushId, Store, Timing
from slotrain.pserver.table.checks import NO_FLOATS
from slotrain.trainer.cpu.program import Program
from slotrain.trainer.cpu.staging import NO_OFFSETS
from slotrain.trainer.cpu.stepping import CALLED, LOOP, REFUSED, steps_kernel
from slotrain.trainer.worker.pipeline import ExchangePipeline, Trained
from slotrain.trainer.worker.replica import Replica


class CompiledPipeline(ExchangePipeline):
    """The kernel does what `advance` does, bit for bit, and leaves the unusual steps to it."""

    @staticmethod
    def fits(replica: Replica, store: Store) -> bool:
        is_embedded = type(store) is EmbeddedStore and not store.overlaps
        return is_embedded and type(replica.training.program) is Program

    def advance_through(self, run: Step) -> Iterator[Trained]:
        """As `advance` with each step. Take each result before asking for the next."""
        order, at = cast(EmbeddedStore, self._store).partition.order, 0
        while at < run.length:
            if trained := self.advance(run.cut(at, at + 1)):
                yield trained
            number = self._replica.recipe.first_step + run.number + at * run.stride
            count = order.steps_before_sweep(number, run.stride, run.length - at - 1)
            for trained in self._train(run.cut(at, at + count + 1)) if count else ():
                at += trained.step.length
                yield trained
            at += 1

    def _train(self, run: Step) -> Iterator[Trained]:
        """Its first step has been pulled. Train those before its last, or as many as can be."""
        assert self._pulled
        replica, store, staged = self._replica, cast(EmbeddedStore, self._store), self._pulled[1]
        network, optimizer, merge = replica.network, replica.optimizer, replica.merge
        partition, batch, first = store.partition, run.batch, replica.recipe.first_step + run.number
        numbers = range(first, first + (run.length - 1) * run.stride, run.stride)
        scales = list(map(replica.recipe.schedule.scale, numbers))
        losses, versions = np.empty(len(numbers)), np.full(run.length, self._version)
        replica.training.set_stage(staged, first, run.first_row, staged.batch.rows / run.rows)
        program, logits = self._program(run)
        room = staged.room()
        store.channel.reserve(len(room[2]))
        merged = (merge.base, merge.wire) if merge else (NO_FLOATS, NO_FLOATS)
        loop = self._loop.copy()
        fields = loop[0]
        tables = partition.tables  # which keeps them alive for the kernel
        fields["store"], fields["bytes_max"] = tables.address, tables.unchecked_bytes
        fields["first"], fields["stride"], fields["rows"] = first, run.stride, staged.batch.rows
        fields["unmerged_steps"] = merge.unmerged_steps if merge else 0
        fields["all_key_weights"] = (
            0 if batch.key_weights is None else batch.key_weights.ctypes.data
        )
        arguments = (
            loop.ctypes.data,
            (batch.keys, NO_OFFSETS if batch.offsets is None else batch.offsets, batch.labels),
            staged.index_arguments(),
            room,
            program,
            (cast(Program, optimizer.program).calls, network.weights, network.gradients, *merged),
            (np.array(optimizer.coming_factors(scales), "f4"), np.array(scales), losses, versions),
        )
        waiting_for, waited_s = -1, 0.0
        while (status := steps_kernel()(*arguments)) == WAITING:
            if fields["done"] != waiting_for:
                waiting_for, waited_s = fields["done"], fields["barrier_s"]
            if fields["barrier_s"] - waited_s > partition.config.timeout_s:
                partition.order.time_out(PushId(self._generation, numbers[waiting_for], self._part))
        done = int(fields["done"])
        step = run.cut(done, done + 1)
        staged.loaded(step.batch)
        self._stopwatch.computed_beside(Timing(*loop[["barrier_s", "push_s", "pull_s"]].item()))
        self._pulled, self._version = (step, staged), int(versions[done])
        optimizer.updates += done
        staleness = []
        if merge:
            merge.unmerged_steps = int(fields["unmerged_steps"])
            staleness = np.maximum(versions[1 : done + 1] - versions[:done] - 1, 0).tolist()
        if done:
            logits = {label: own[: done * staged.batch.rows] for label, own in logits.items()}
            yield Trained(run.cut(0, done), sum(losses[:done].tolist()) / done, staleness, logits)
        if status:
            push = self._push(staged, numbers[done], scales[done])
            if status == REFUSED:
                push.dense = merge.wire if merge else network.gradients
                store.channel.stage(push, None)
            raise partition.order.refusal(status, push.id, 1)

    def _program(self, run: Step) -> tuple[tuple[I64, I64, I64], dict[str, F32]]:
        """Its calls, the moves of its inputs, and the copies of its logits; and room for those."""
        training, batch = self._replica.training, run.batch
        program, plan = cast(Program, training.program), training.plan
        moves = program.moves(plan.dense, batch.dense, run.length)
        moves += program.moves(plan.labels, batch.labels, run.length)
        if batch.weights is not None:
            moves += program.moves(plan.row_weights, batch.weights, run.length)
        logits, copies = {}, []
        for label, node in self._replica.network.graph.logits.items():
            buffer = plan.values[node].data
            logits[label] = own = np.empty((batch.rows * buffer.rows, buffer.columns), np.float32)
            copies.append((program.descriptor(buffer), own.ctypes.data, own.nbytes // run.length))
        return (program.calls, np.array(moves), np.array(copies, np.int64).reshape(-1, 3)), logits

    @functools.cached_property
    def _loop(self) -> np.ndarray[tuple[int], np.dtype[np.void]]:
        """With the fields that no run changes."""
        replica, store = self._replica, cast(EmbeddedStore, self._store)
        plan, descriptor = replica.training.plan, cast(Program, replica.training.program).descriptor
        assert replica.network.graph.loss is not None
        fields = {
            **{name: code_address(load()) for name, load in CALLED.items()},
            "order": store.partition.order.address,
            "channel": store.channel.address,
            "generation": self._generation,
            "part": self._part,
            "factors": replica.optimizer.factors.ctypes.data,
            "clock": descriptor(plan.clock),
            "loss": descriptor(plan.values[replica.network.graph.loss].data),
            "spoilt": descriptor(plan.spoilt),
            "pulled": descriptor(plan.rows),
            "gradients": descriptor(plan.row_gradients),
            "keys": descriptor(plan.keys),
            "key_weights": descriptor(plan.key_weights),
            "merge_steps": replica.merge.steps if replica.merge else 0,
            "merge_scale": replica.merge.scale if replica.merge else 0,
        }
        return np.array([tuple(fields.get(name, 0) for name in LOOP.names or ())], LOOP)
