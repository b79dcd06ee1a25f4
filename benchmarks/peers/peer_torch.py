"""Train the benchmark's model with PyTorch and FBGEMM's fused embedding tables (TorchRec's).

    python peer_torch.py DATA [--hidden 64 32] [--keys 3] [--bf16] [--tables slotrain]
    (needs torch 2.13.0, fbgemm-gpu-cpu 1.8.0, numpy and pyarrow)

The peer gets every advantage: parsing, hashing keys into fixed tables and batching
are done before the clock starts. Prints one JSON line.

With `--tables slotrain` the same network sits on slotrain's tables, which take the keys as they
are and grow on the clock. That needs slotrain in place of FBGEMM.
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch
from make_clicks import DENSE, VOCABULARY, auc

SLOTS = len(VOCABULARY)
BUCKETS = np.minimum(np.array(VOCABULARY) * 20, 1_000_003) | 1


def read(folder: Path, batch: int, bag: int, hashed: bool) -> list[tuple[torch.Tensor, ...]]:
    names = ["f1"] + [f"f{3 + i}" for i in range(DENSE)]
    names += [f"f{4 + DENSE + (1 + bag) * i + k}" for i in range(SLOTS) for k in range(bag)]
    table = pa.concat_tables(
        pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(autogenerate_column_names=True),
            pyarrow.csv.ParseOptions(delimiter=" "),
            pyarrow.csv.ConvertOptions(include_columns=names),
        )
        for path in sorted(folder.iterdir())
    )
    columns = [column.to_numpy() for column in table.columns]
    label = torch.tensor(columns[0], dtype=torch.float32)
    dense = torch.tensor(np.stack(columns[1 : 1 + DENSE], 1), dtype=torch.float32)
    by_slot = np.stack(columns[1 + DENSE :]).reshape(SLOTS, bag, -1).transpose(0, 2, 1)
    keys = torch.tensor(by_slot % BUCKETS[:, None, None] if hashed else by_slot)
    cuts = [slice(i, i + batch) for i in range(0, len(label) - batch + 1, batch)]
    return [(label[cut], dense[cut], keys[:, cut].flatten()) for cut in cuts]


def fused_tables(dim: int) -> torch.nn.Module:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(int(size), dim, *place) for size in BUCKETS],
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.05,
    )
    tables.init_embedding_weights_uniform(-0.01, 0.01)
    return tables


def slotrain_tables(dim: int) -> torch.nn.Module:
    from slotrain.torch import EmbeddingBag

    return EmbeddingBag(
        {f"C{slot}": dim for slot in range(SLOTS)},
        mode="sum",
        include_last_offset=True,
        settings={"optimizer": {"name": "rowwise_adagrad", "lr": 0.05}, "init_range": 0.01},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--hidden", type=int, nargs="+", default=[512, 256, 128, 32])
    parser.add_argument("--dim", type=int, default=8, help="FBGEMM needs a multiple of 4")
    parser.add_argument("--keys", type=int, default=1, help="of each slot; their rows are summed")
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--tables", choices=["fbgemm", "slotrain"], default="fbgemm")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)

    hashed = args.tables == "fbgemm"
    tables = fused_tables(args.dim) if hashed else slotrain_tables(args.dim)
    widths = [DENSE + SLOTS * args.dim, *args.hidden]
    net = torch.nn.Sequential()
    for a, b in itertools.pairwise(widths):
        net.extend([torch.nn.Linear(a, b), torch.nn.ReLU(inplace=True)])
    net.append(torch.nn.Linear(widths[-1], 1))
    adam = torch.optim.Adam(net.parameters(), lr=1e-3, fused=True)
    offsets = torch.arange(SLOTS * args.batch + 1) * args.keys

    def logit(dense: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        features = torch.cat([tables(keys, offsets), dense], 1)
        with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
            return net(features).float().squeeze(1)

    train = read(args.data / "train", args.batch, args.keys, hashed)
    start = time.perf_counter()
    for label, dense, keys in train:
        adam.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logit(dense, keys), label).backward()
        adam.step()
    speed = len(train) * args.batch / (time.perf_counter() - start)

    valid = read(args.data / "valid", args.batch, args.keys, hashed)
    with torch.no_grad():
        scored = [(label, logit(*rest)) for label, *rest in valid]
    label, score = (torch.cat(part).numpy() for part in zip(*scored, strict=False))
    print(json.dumps({"samples_per_s": round(speed), "auc": round(auc(label, score), 4)}))


if __name__ == "__main__":
    main()
