"""Follow mode: measure on each new partition, train on it, and publish what passes the gate.

A checkpoint that lists the partition as done comes before its publication, and a restart
publishes whatever that checkpoint still owes. So none is skipped, and none published twice.
"""

import dataclasses
import logging
import time
from typing import Any

from slotrain._storage import Folder
from slotrain.dataset.chunks import files_of, list_chunks
from slotrain.dataset.io.sources import versions_of
from slotrain.dataset.position import Ledger
from slotrain.dataset.readers.group import NoRowsError
from slotrain.errors import InputError, SlotrainError
from slotrain.pserver.snapshots.manifest import Shrunk
from slotrain.trainer.config.spec import Follow
from slotrain.trainer.job.driver import Driver
from slotrain.trainer.job.gate import objections
from slotrain.trainer.job.handover import next_update
from slotrain.trainer.network.saved import MANIFEST
from slotrain.trainer.output.identity import file_changes, without_secrets
from slotrain.trainer.output.run_folder import PUBLISHED

log = logging.getLogger(__name__)

Record = dict[str, Any]

_NAP_S = 0.2


class Follower:
    def __init__(self, driver: Driver, follow: Follow) -> None:
        self._driver, self._follow, self._setup = driver, follow, driver.setup
        self._job, self._data, self._model = driver.setup.job, driver.data, driver.model
        self._monitor, self._checkpointer = driver.monitor, driver.checkpointer

    def train(self) -> None:
        if self._checkpointer.stored.last_step is None:
            self._secure()
        self._publish()
        while name := self._next_partition():
            self._learn(name)
            if self._monitor.state.partition:  # `max_steps` has cut it short.
                self._checkpointer.save_if_new()
                return
            self._publish()

    def _next_partition(self) -> str | None:
        if self._monitor.state.partition:
            return str(self._monitor.state.partition["name"])
        partitions, follow = self._setup.partitions, self._follow
        assert partitions is not None
        done = {record["name"] for record in self._monitor.state.partitions}
        began = look_at = self._monitor.clock()
        while self._monitor.state.position.step != self._job.train.max_steps:
            if self._driver.interrupts.asked:
                raise self._checkpointer.interrupted()
            if self._monitor.clock() >= look_at:
                for name in partitions.finished():
                    if name not in done and partitions.files(name):
                        return name
                if self._monitor.clock() - began >= follow.idle_seconds:
                    break
                look_at = self._monitor.clock() + follow.poll_seconds
                self._monitor.tell("waiting")
            self._monitor.stop_clock()
            time.sleep(_NAP_S)
        return None

    def _learn(self, name: str) -> None:
        state, setup, data = self._monitor.state, self._setup, self._job.data
        assert setup.partitions is not None
        chunks = list_chunks(setup.spec, setup.partitions.files(name))
        files = without_secrets(versions_of(files_of(chunks)))
        if state.partition and (changes := file_changes(state.partition["files"], files)):
            raise InputError(f"the partition {name} changed while it was in training: {changes[0]}")
        self._monitor.tell("loading")
        try:
            self._monitor.costs.load_seconds += self._data.switch(chunks)
            self._data.train.plan().expected_rows()  # A queue has read nothing until now.
        except NoRowsError as nothing:
            if state.partition:
                raise
            self._pass_over(name, nothing.ledger)
            return
        if not state.partition:
            before = None
            if state.position.ledger.trained or setup.taken.is_trained:
                weight = 1 / (data.sample_negatives * data.negative_rate)
                measuring = dataclasses.replace(setup.measuring, negative_weight=weight)
                before = self._model.measure(self._data.train, measuring).report()
            position = state.position
            state.partition = {
                "name": name,
                "files": files,
                "first_step": position.step,
                "epoch_stop": position.epoch + self._job.train.epochs,
                "trained_before": position.ledger.trained,
                "before": before,
            }
        self._driver.train_epochs(state.partition["epoch_stop"])
        if state.position.epoch == state.partition["epoch_stop"]:
            self._judge(state.partition)

    def _pass_over(self, name: str, set_aside: Ledger) -> None:
        """The next checkpoint records it. A restart before that reads the partition again."""
        state = self._monitor.state
        reason = f"{set_aside.rejected:,} rejected and {set_aside.sampled_out:,} sampled out"
        reason = f"it has no rows to train on, with {reason}"
        log.warning("the partition %s is passed over: %s", name, reason)
        self._data.record_rejected()
        state.position = state.position._replace(ledger=state.position.ledger.plus(set_aside))
        record: Record = {"name": name, "rows": 0, "before": None, "after": None}
        state.partitions.append(
            record | {"held_back": [reason], "rewound": False, "published": None}
        )

    def _judge(self, partition: Record) -> None:
        state, gate = self._monitor.state, self._follow.gate
        rows = state.position.ledger.trained - partition["trained_before"]
        record = {"name": partition["name"], "rows": rows, "before": partition["before"]}
        record["after"] = state.valid
        published = [earlier for earlier in state.partitions if earlier["published"]]
        accepted = published[-1] if published else self._setup.taken.accepted
        reasons = list(objections(gate, record, accepted)) if gate else []
        updates = [earlier["published"] for earlier in published] or self._setup.earlier_updates
        kind = "delta" if len(published) % self._follow.full_every else "full"
        record["held_back"] = reasons
        record["rewound"] = bool(gate and gate.rewind and reasons)
        record["published"] = None if reasons else f"{kind}-{next_update(updates):06}"
        if reasons:
            fate = "held back, and unlearnt" if record["rewound"] else "held back"
            log.warning("the partition %s is %s: %s", record["name"], fate, "; ".join(reasons))
        if record["rewound"]:
            self._rewind(partition["first_step"], rows)
        state.partitions.append(record)
        state.partition = None
        self._secure()

    def _rewind(self, step: int, rows: int) -> None:
        """The weights go back, but steps count on, so that no checkpoint is overwritten."""
        self._checkpointer.load_model_of(step)
        self._model.generation += 1
        self._model.expect_step(self._monitor.state.position.step)
        state, ledger = self._monitor.state, self._monitor.state.position.ledger
        ledger = ledger._replace(trained=ledger.trained - rows, held_out=ledger.held_out + rows)
        state.position = state.position._replace(ledger=ledger)
        state.valid = state.valid_step = None
        self._monitor.costs.rows_reached = ledger.trained

    def _secure(self) -> None:
        """Without this checkpoint there would be nothing to rewind to."""
        self._checkpointer.save()
        if not self._checkpointer.stored.wait():
            raise SlotrainError("follow mode cannot go on without that checkpoint")

    def _publish(self) -> None:
        state = self._monitor.state
        names = [record["published"] for record in state.partitions if record["published"]]
        if state.partition or not names or self._published(names[-1]).has(MANIFEST):
            return
        if state.partitions[-1]["published"]:
            parent = self._published(names[-2]) if names[-1].startswith("delta") else None
            self._monitor.tell("saving")
            folder, dense = self._published(names[-1]), self._model.dense_state()
            shrunk = Shrunk(**dict(self._follow.shrink)) if self._follow.shrink else None
            self._model.begin_save(
                folder, state.position.step, dense, None, parent, shrunk
            ).finish()
            log.info("published %s from the partition %s", names[-1], state.partitions[-1]["name"])

    def _published(self, name: str) -> Folder:
        return self._driver.output.folder.follow(f"{PUBLISHED}/{name}")
