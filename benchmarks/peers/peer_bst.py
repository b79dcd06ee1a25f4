"""Train BST with PyTorch and FBGEMM's fused embedding tables, on the rows that bst.py made.

    python peer_bst.py ROWS.npy SETTINGS_AS_JSON

The peer gets every advantage: its batches are ready, it needs no mask since all histories are
full, and its first steps are not timed. Prints its rows a second, eager and compiled, as JSON.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from papers import Bst

WARM_UP_STEPS = 10


def speed(rows: torch.Tensor, settings: dict[str, Any], compiled: bool) -> float:
    """A row is the label, the user, the item, and the history."""
    width, length, size = settings["embedding_dim"], rows.shape[1] - 3, settings["batch_size"]
    table = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(int(rows.max()) + 1, width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.05,
    )
    table.init_embedding_weights_uniform(-0.01, 0.01)
    net = Bst(2 * width, length, width, settings["hidden"], settings["heads"])
    adam = torch.optim.Adam(net.parameters(), lr=1e-3, fused=True)

    def loss_of(vectors: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        single, history = vectors.view(size, -1, width).split([2, length], 1)
        logits = net(single.flatten(1), single[:, 1], history)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)

    loss = torch.compile(loss_of) if compiled else loss_of
    batches = [(part[:, 1:].flatten(), part[:, :1].float()) for part in rows.split(size)]
    offsets, start = torch.arange(size * (2 + length) + 1), 0.0
    for step, (keys, labels) in enumerate(batches):
        start = time.perf_counter() if step == WARM_UP_STEPS else start
        adam.zero_grad()
        loss(table(keys, offsets), labels).backward()
        adam.step()
    return float((len(batches) - WARM_UP_STEPS) * size / (time.perf_counter() - start))


if __name__ == "__main__":
    settings, rows = json.loads(sys.argv[2]), torch.from_numpy(np.load(sys.argv[1]))
    torch.set_num_threads(settings["cores"])
    torch.set_flush_denormal(True)
    print(
        json.dumps({way: speed(rows, settings, way == "compiled") for way in ("eager", "compiled")})
    )
