"""The table, with admission, eviction, snapshots and deltas, against a plain dictionary."""

import copy
import dataclasses

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from slotrain.pserver import EmbeddedParameters
from slotrain.pserver.snapshots.saved_tables import SavedTables
from slotrain.pserver.table.records import hashes_of, keys_of

# Keys that share a shard and a tag, or crowd an index's two ends, as well as ordinary ones.
CROWDED = [top + low for top in (7 << 56, (8 << 56) - 16, 9 << 56 | 5 << 40) for low in range(9)]
KEYS = [0, 1, 2, 3, 2**63, 2**64 - 1, *keys_of(np.array(CROWDED, np.uint64)).tolist()]
HASHES = dict(zip(KEYS, hashes_of(np.array(KEYS, np.uint64)).tolist(), strict=True))

LIFE_CYCLES = st.fixed_dictionaries(
    {
        "admit_after": st.sampled_from([1, 2, 4]),
        "sweep_every_steps": st.sampled_from([1, 3]),
        "decay": st.sampled_from([1.0, 0.5]),
        "max_unseen_steps": st.sampled_from([None, 1, 4]),
        "min_score": st.sampled_from([0, 1.5]),
        "max_keys": st.sampled_from([None, 2, 9]),
    }
)


@dataclasses.dataclass
class Entry:
    last_step: int
    shows: float = 0
    clicks: float = 0
    #: None while the key waits.
    weight: float | None = None


class Plain:
    def __init__(self, life):
        self.life, self.entries = life, {}
        self.steps = self.admitted = self.evicted = 0

    def decay(self, entry):
        every = self.life.sweep_every_steps
        return np.float32(self.life.decay ** (self.steps // every - entry.last_step // every))

    def score(self, entry):
        return (entry.shows + np.float32(self.life.click_weight) * entry.clicks) * self.decay(entry)

    def push(self, push):
        columns = push.keys.values.tolist(), push.gradients, push.shows, push.clicks
        for key, gradient, shows, clicks in zip(*columns, strict=True):
            entry = self.entries.setdefault(key, Entry(self.steps))
            entry.shows = entry.shows * self.decay(entry) + shows
            if entry.weight is None and entry.shows >= self.life.admit_after:
                entry.weight, self.admitted = 0, self.admitted + 1
            if entry.weight is not None:
                entry.clicks = entry.clicks * self.decay(entry) + clicks
                entry.weight -= gradient
            entry.last_step = self.steps
        self.steps += 1
        if self.steps % self.life.sweep_every_steps == 0:
            self.sweep()

    def sweep(self):
        rows_before, life = len(self.keys(waiting=False)), self.life
        self.entries = {
            key: entry
            for key, entry in self.entries.items()
            if self.score(entry) >= life.min_score
            and self.steps - 1 - entry.last_step <= (life.max_unseen_steps or np.inf)
        }
        for waiting in (False, True) if life.max_keys else ():
            ranked = sorted(
                (self.score(self.entries[key]), self.entries[key].last_step, HASHES[key], key)
                for key in self.keys(waiting)
            )
            for *_, key in ranked[: -life.max_keys]:
                del self.entries[key]
        self.evicted += rows_before - len(self.keys(waiting=False))

    def keys(self, waiting):
        own = (key for key, entry in self.entries.items() if (entry.weight is None) == waiting)
        return sorted(own, key=HASHES.get)

    def weights(self):
        return [self.entries.get(key, Entry(0)).weight or 0 for key in KEYS]


@pytest.mark.parametrize(("mode", "has_disk"), [("sync", False), ("async", False), ("sync", True)])
def test_table_is_a_dictionary(kit, tmp_path_factory, mode, has_disk):
    reached = set()

    class Machine(RuleBasedStateMachine):
        @initialize(life=LIFE_CYCLES)
        def start(self, life):
            table = life | {"optimizer": {"name": "sgd", "lr": 1}, "init_range": 0}
            disk = str(tmp_path_factory.getbasetemp()) if has_disk else None
            self.config = kit.config(1, settings=table, mode=mode, disk=disk)
            self.parameters = EmbeddedParameters(self.config)
            self.store = self.parameters.connect()
            self.plain = Plain(self.config.tables[0].settings)
            self.generation, self.step, self.saved = 0, 0, []
            self.root = tmp_path_factory.mktemp("stateful")

        @rule(batches=st.lists(st.sets(st.sampled_from(KEYS)), min_size=1, max_size=4))
        def push(self, batches):
            for keys in map(sorted, batches):
                kit.rows(self.store, self.config, keys, training=True)
                ids = {"generation": self.generation, "seed": self.step}
                push = kit.push(self.config, self.step, keys, **ids)
                for _ in range(2):
                    self.store.exchange(push, None).wait()
                self.plain.push(push)
                self.step += 1

        @rule()
        def save(self):
            folder = self.root / str(len(self.saved))
            self.parameters.save(folder)
            self.saved.append((folder, copy.deepcopy(self.plain)))
            tensors, entries = kit.tensors(folder), self.plain.entries
            for prefix, waiting in (("t0.", False), ("t0.waiting_", True)):
                keys = self.plain.keys(waiting)
                assert tensors[prefix + "keys"].tolist() == keys
                assert tensors[prefix + "last_step"].tolist() == [
                    entries[k].last_step for k in keys
                ]
                counts = [[entries[k].shows, entries[k].clicks][: 2 - waiting] for k in keys]
                assert tensors[prefix + "counts"].tolist() == counts

        @precondition(lambda self: self.saved)
        @rule(choice=st.integers(0, 99))
        def save_delta(self, choice):
            parent, before = self.saved[choice % len(self.saved)]
            folder = self.root / str(len(self.saved))
            self.parameters.save(folder, parent)
            self.saved.append((folder, copy.deepcopy(self.plain)))
            tensors, rows = kit.tensors(folder), self.plain.keys(waiting=False)
            changed = [key for key in rows if before.entries.get(key) != self.plain.entries[key]]
            removed = [key for key in before.keys(waiting=False) if key not in rows]
            assert (tensors["t0.keys"].tolist(), tensors["t0.removed"].tolist()) == (
                changed,
                removed,
            )
            if removed and changed:
                reached.add("delta")

        @precondition(lambda self: self.saved)
        @rule(choice=st.integers(0, 99), step=st.integers(0, 5))
        def load(self, choice, step):
            folder, plain = self.saved[choice % len(self.saved)]
            assert kit.rows(SavedTables(folder), self.config, KEYS).tolist() == plain.weights()
            self.parameters.load(folder)
            self.plain, self.generation, self.step = copy.deepcopy(plain), self.generation + 1, step
            self.parameters.start_at(self.generation, step)

        @invariant()
        def agrees(self):
            plain, stats = self.plain, self.parameters.stats()["t0"]
            assert kit.rows(self.store, self.config, KEYS).tolist() == plain.weights()
            counts = len(plain.keys(False)), plain.admitted, len(plain.keys(True)), plain.evicted
            assert stats[:4] == counts
            reached.update(name for name in ("waiting", "evicted") if getattr(stats, name))
            # So that the next rule finds the crowded keys on disk.
            for lane in (7, 9) if has_disk else ():
                tier = self.parameters._partition.tables.disk
                with tier._cleaning:
                    tier._clean_lane(tier._shards[lane], kept_share=0)
                reached.update(["disk"] * bool(self.parameters.disk_stats().read_late))

    quick = settings(
        max_examples=40, stateful_step_count=25, derandomize=True, deadline=None, database=None
    )
    run_state_machine_as_test(Machine, settings=quick)
    assert reached == {"waiting", "evicted", "delta", *["disk"] * has_disk}
