"""A plain NumPy training loop whose embeddings live on parameter servers.

slotrain pserver &
python docs/numpy_loop.py 127.0.0.1:7370
"""

import os
import sys

import numpy as np

from slotrain.pserver import Keys, Pull, Push, PushId, RemoteParameters, StoreConfig, TableConfig

WIDTH, ROWS = 4, 256
random = np.random.default_rng(0)
items = random.integers(0, 2**64, 500, np.uint64)
click_rates = random.beta(0.5, 0.5, len(items))
output_weights = np.ones(WIDTH, np.float32)

config = StoreConfig(tables=(TableConfig(name="items", width=WIDTH),))
with RemoteParameters(config, sys.argv[1:], os.environ.get("SLOTRAIN_TOKEN")) as parameters:
    parameters.start_at(generation=0, step=0)
    store = parameters.connect()
    for step in range(201):
        shown = random.integers(0, len(items), ROWS)
        labels = random.random(ROWS) < click_rates[shown]

        # The store takes each key once, so gradients and counts are summed by key.
        distinct, inverse = np.unique(items[shown], return_inverse=True)
        keys = Keys(distinct, starts=np.array([0, len(distinct)]))
        rows = np.empty((len(distinct), WIDTH), np.float32)
        store.exchange(None, Pull(keys, rows.ravel(), training=True)).wait()

        scores = 1 / (1 + np.exp(-rows[inverse] @ output_weights))
        errors, shows, clicks = (
            np.bincount(inverse, values).astype(np.float32)
            for values in ((scores - labels) / ROWS, None, labels)
        )
        gradients = np.outer(errors, output_weights).ravel()
        push_id = PushId(generation=0, step=step, part=0)
        store.exchange(Push(push_id, keys, gradients, shows, clicks), None).wait()
        if step % 50 == 0:
            print(
                f"step {step}: logloss {-np.log(np.where(labels, scores, 1 - scores)).mean():.3f}"
            )
