"""Write the benchmark's click log: Criteo-shaped multi-slot files with a planted signal.

    python make_clicks.py OUT --rows 2000000        (needs numpy and pyarrow)

A line holds a label, 13 dense floats and 26 sparse slots of 63-bit keys: one each, or --keys.
Keys follow a power law over the vocabulary sizes of Criteo's Display Ads data.
Prints the click rate and the AUC of the planted model, which no trainer can beat.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

VOCABULARY = [
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
]  # fmt: skip
DENSE = 13
SKEW = 1.1
#: --salt changes only rarer keys than these, so that a step has as many distinct keys as before.
COMMON_RANKS = 1000


def mix(x: np.ndarray) -> np.ndarray:
    for factor in (0xD6E8FEB86659FD93, 0xD6E8FEB86659FD93):
        x = (x ^ (x >> np.uint64(32))) * np.uint64(factor)
    return x ^ (x >> np.uint64(32))


def effect(keys: np.ndarray, salt: int) -> np.ndarray:
    """A value in [-1, 1) that depends on the key alone."""
    return (mix(keys + np.uint64(salt)) >> np.uint64(11)) / 2.0**52 - 1


def pooled(bags: np.ndarray, salt: int) -> np.ndarray:
    """Every key of a bag counts, and the spread is that of one key."""
    return effect(bags, salt).sum(0) / np.sqrt(len(bags))


def draw(
    rng: np.random.Generator, rows: int, bag: int = 1, salt: int = 0, skew: float = SKEW
) -> tuple[pa.Table, np.ndarray, np.ndarray]:
    dense = rng.random((DENSE, rows)).round(4)
    keys = []
    for slot, size in enumerate(VOCABULARY):
        top = (size + 1) ** (1 - skew)
        rank = ((1 + rng.random((bag, rows)) * (top - 1)) ** (1 / (1 - skew))).astype(np.uint64)
        rank[rank > COMMON_RANKS] += np.uint64(salt << 40)
        keys.append((mix(rank + np.uint64(slot << 32)) >> np.uint64(1)) | np.uint64(1))
    logit = -1.5 + np.linspace(-0.6, 0.6, DENSE) @ (dense - 0.5)
    logit += 0.3 * sum(pooled(k, 1) for k in keys)
    logit += 0.6 * sum(
        pooled(a, 2) * pooled(b, 2) for a, b in zip(keys[::2], keys[1::2], strict=False)
    )
    label = (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int8)
    one = np.ones(rows, np.int8)
    columns = [one, label, one * DENSE, *dense]
    for k in keys:
        columns += [one * bag, *k]
    return pa.table(columns, names=[str(i) for i in range(len(columns))]), label, logit


def for_vw(table: pa.Table, bag: int) -> pa.Table:
    """Vowpal Wabbit's text, at its shortest: numbers for names, and all keys in one namespace.

    No key is in two slots, so that loses nothing.
    """
    label, dense, slots = table[1], table.columns[3 : 3 + DENSE], table.columns[3 + DENSE :]
    columns = [pc.if_else(pc.equal(label, 1), "1 |d", "-1 |d")]
    for name, values in enumerate(dense):
        columns.append(pc.binary_join_element_wise(str(name), values.cast(pa.string()), ":"))
    columns.append("|c")
    columns += [keys.cast(pa.string()) for at, keys in enumerate(slots) if at % (bag + 1)]
    return pa.table([pc.binary_join_element_wise(*columns, " ")], names=["line"])


def auc(label: np.ndarray, score: np.ndarray) -> float:
    ordered = label[np.argsort(score)].astype(np.int64)
    negatives_below = np.cumsum(1 - ordered)
    return float(ordered @ negatives_below / (ordered.sum() * negatives_below[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--files", type=int, default=8)
    parser.add_argument("--keys", type=int, default=1, choices=range(1, 128), metavar="PER_SLOT")
    parser.add_argument("--salt", type=int, default=0, help="gives the rare keys other values")
    parser.add_argument("--skew", type=float, default=SKEW, help="0 draws keys uniformly")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--vw", action="store_true", help="also write train.vw and valid.vw")
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    plain = pyarrow.csv.WriteOptions(include_header=False, delimiter=" ")
    unquoted = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    parts = [(f"train/part-{i:03}", args.rows // args.files) for i in range(args.files)]
    for name, rows in [*parts, ("valid/part-000", 100_000)]:
        table, label, logit = draw(rng, rows, args.keys, args.salt, args.skew)
        (args.out / name).parent.mkdir(parents=True, exist_ok=True)
        pyarrow.csv.write_csv(table, args.out / name, plain)
        if args.vw:
            whole = (args.out / name).parent.with_suffix(".vw")
            with whole.open("wb" if name.endswith("-000") else "ab") as file:
                pyarrow.csv.write_csv(for_vw(table, args.keys), file, unquoted)
    print(json.dumps({"click_rate": float(label.mean()), "best_auc": auc(label, logit)}))


if __name__ == "__main__":
    main()
