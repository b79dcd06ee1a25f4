"""Rows a second of the standard net on one GPU in bf16, against PyTorch on the same card.

python benchmarks/gpu.py [--rows N]

It exits 1 without a GPU, or if a target is missed. The comparison needs PyTorch with CUDA.
"""

import argparse
import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from slotrain import InputError, run_job
from slotrain._native.cuda.device import Device, count_gpus
from slotrain.trainer.cuda.network import kernel_source
from slotrain.trainer.preflight.synthetic import DENSE, VOCABULARIES, write_clicks

HIDDEN, WIDTH = [512, 256, 128, 32], 8
TARGET_BATCH, TARGET_ROWS_PER_S, TARGET_RATIO = 8192, 10e6, 3
PEER_STEPS = 1000


def ours(folder: Path, batch: int) -> tuple[float, dict[str, float]]:
    settings = [f"model.hidden={HIDDEN}", f"model.embedding_dim={WIDTH}", "train.epochs=4"]
    settings += [f"train.batch_size={batch}", "train.device=gpu", "train.precision=bf16"]
    summary = run_job(folder / "job.yaml", [*settings, "train.workers=1"], fresh=True)
    return summary["rows_per_second"], summary["time"]


def pytorch(batch: int) -> float:
    """It gets every advantage: fixed tables, no deduplication, and batches already on the GPU."""
    device = "cuda"
    sizes, random = VOCABULARIES.astype(np.int64), np.random.default_rng(0)
    drawn = random.zipf(1.15, (16, batch, len(sizes))) % sizes + sizes.cumsum() - sizes
    pool = torch.as_tensor(drawn, device=device)
    keys, dense = pool[0].clone(), torch.rand(batch, DENSE, device=device)
    labels = (torch.rand(batch, 1, device=device) < 0.25).float()
    table = torch.empty(int(sizes.sum()), WIDTH, device=device).uniform_(-0.01, 0.01)
    squares = torch.zeros(len(table), device=device)
    widths = itertools.pairwise([len(sizes) * WIDTH + DENSE, *HIDDEN, 1])
    layers = [layer for pair in widths for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    net = torch.nn.Sequential(*layers[:-1]).to(device)
    adam = torch.optim.Adam(net.parameters(), fused=True, capturable=True)

    def step() -> None:
        flat = keys.view(-1)
        rows = table[flat].requires_grad_()
        adam.zero_grad()
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            logits = net(torch.cat([rows.view(batch, -1), dense], 1))
        torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), labels).backward()
        adam.step()
        squares.index_add_(0, flat, rows.grad.square().mean(1))
        table.index_add_(0, flat, rows.grad / (squares[flat, None].sqrt() + 1e-8), alpha=-0.05)

    warming, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    warming.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warming):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for number in range(PEER_STEPS):
        keys.copy_(pool[number % len(pool)])
        graph.replay()
    torch.cuda.synchronize()
    return PEER_STEPS * batch / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    rows = parser.parse_args().rows
    try:
        count_gpus()
    except InputError as missing:
        sys.exit(f"not run: {missing}")
    print(Device(0, kernel_source()).versions())
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        write_clicks(Path(folder), rows, files=8, seed=0)
        for batch in TARGET_BATCH, 512:
            speed, shares = ours(Path(folder), batch)
            print(f"batch {batch}: {speed:,.0f} rows/s; the worker's time: {shares}")
            peer = pytorch(batch) if torch.cuda.is_available() else None
            if peer:
                print(f"batch {batch}: PyTorch {peer:,.0f} rows/s; ratio {speed / peer:.2f}")
            if batch == TARGET_BATCH and speed < TARGET_ROWS_PER_S:
                missed.append(f"{TARGET_ROWS_PER_S:,.0f} rows/s")
            if batch == TARGET_BATCH and not (peer and speed >= TARGET_RATIO * peer):
                missed.append(
                    f"{TARGET_RATIO} times PyTorch" + ("" if peer else ", which has no GPU")
                )
    if missed:
        sys.exit(f"not shown: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
