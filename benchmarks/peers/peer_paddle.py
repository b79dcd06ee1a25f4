"""Time PaddlePaddle on a folder of Criteo-shaped multi-slot files and print one JSON line.

Line layout: label (uint64 x1), dense (float x13), C1..C26 (uint64 x1 each).

  load   InMemoryDataset.load_into_memory, the fastest of its repeats
  ps     fleet async parameter server: one server process and one worker process
  local  one process, a bounded table (keys modulo 1,000,001), lazy Adam

Training times cover only the passes over data that is already in memory, unless
--dataset queue is given; then they include reading and parsing.

`ps` opens listening sockets, so it runs only where loopback is the sole interface:
  unshare -n sh -c 'ip link set lo up; python peer_paddle.py ps DIR'
"""

import argparse
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time

SLOTS, DENSE, DIM, TABLE_ROWS = 26, 13, 8, 1_000_001
SERVER_PORT, WORKER_PORT = 36011, 36012


def parse_args():
    p = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    p.add_argument("mode", choices=["load", "ps", "local"])
    p.add_argument("folder")
    p.add_argument("--fc", default="512-256-128-32", help="hidden widths, e.g. 64-32")
    p.add_argument("--batch", type=int, default=512)
    p.add_argument("--threads", type=int, default=2)
    p.add_argument("--epochs", type=int, default=3, help="passes (for load: repeats)")
    p.add_argument("--dataset", choices=["memory", "queue"], default="memory")
    p.add_argument(
        "--pipe",
        default="",
        help="pipe_command; empty reads files directly, Paddle's default is cat",
    )
    p.add_argument(
        "--lookup",
        choices=["fused", "per-slot"],
        default="fused",
        help="one lookup for all slots, or 26",
    )
    p.add_argument(
        "--blas",
        choices=["onednn", "mkl-avx2", "stock"],
        default="onednn",
        help="onednn: matmuls in oneDNN; mkl-avx2: make MKL use AVX2 on AMD; stock: change nothing",
    )
    p.add_argument(
        "--bias",
        choices=["matmul", "plain"],
        default="matmul",
        help="add the bias as ones @ b, or by broadcast",
    )
    p.add_argument(
        "--merge",
        type=int,
        help="ps: batches the worker sums before one push (Paddle's default is 12; 0: none)",
    )
    p.add_argument(
        "--shards", type=int, default=2, help="ps: sparse table shards (Paddle's default is 1000)"
    )
    p.add_argument(
        "--engine",
        choices=["hogwild", "executor"],
        default="hogwild",
        help="local: train_from_dataset threads, or Executor.run on ready numpy batches",
    )
    p.add_argument("--verbose", action="store_true", help="show Paddle's own output")
    p.add_argument("--role", choices=["server", "worker"], help=argparse.SUPPRESS)
    p.add_argument("--result", help=argparse.SUPPRESS)
    args = p.parse_args()
    args.files = sorted(
        e.path for e in os.scandir(os.path.abspath(args.folder)) if e.is_file() and e.name[0] != "."
    )
    if len(args.files) < args.threads:
        p.error(
            "Paddle gives whole files to threads: the folder needs at least one file per thread"
        )
    return args


# ---- inside the Paddle processes ----


def declare_inputs(paddle):
    data = paddle.static.data
    return [data("label", [-1, 1], "int64"), data("dense", [-1, DENSE], "float32")] + [
        data(f"C{i + 1}", [-1, 1], "int64") for i in range(SLOTS)
    ]


def open_dataset(paddle, args, inputs, threads, kind):
    dataset = (
        paddle.distributed.InMemoryDataset()
        if kind == "memory"
        else paddle.distributed.QueueDataset()
    )
    dataset.init(batch_size=args.batch, thread_num=threads, use_var=inputs, pipe_command=args.pipe)
    dataset.set_filelist(args.files)
    return dataset


def build_loss(paddle, args, inputs):
    label, dense, *keys = inputs
    table = paddle.ParamAttr(name="table", initializer=paddle.nn.initializer.Uniform(-0.01, 0.01))

    def embed(ids, width):
        if args.mode == "ps":
            if width > 1:
                ids = paddle.reshape(ids, [-1, 1])
            rows = paddle.static.nn.sparse_embedding(ids, [TABLE_ROWS, DIM], param_attr=table)
        else:
            ids = paddle.remainder(ids, paddle.full([1], TABLE_ROWS, "int64"))
            rows = paddle.static.nn.embedding(
                ids, [TABLE_ROWS, DIM], is_sparse=True, param_attr=table
            )
        return paddle.reshape(rows, [-1, width * DIM])

    parts = (
        [embed(paddle.concat(keys, 1), SLOTS)]
        if args.lookup == "fused"
        else [embed(k, 1) for k in keys]
    )
    x = paddle.concat([*parts, dense], 1)
    ones = paddle.ones_like(label, "float32")
    ones.stop_gradient = True
    widths = [int(w) for w in args.fc.split("-")] + [2]
    for depth, width in enumerate(widths, 1):
        init = paddle.nn.initializer.Normal(std=x.shape[1] ** -0.5)
        weight = paddle.static.create_parameter(
            [x.shape[1], width], "float32", default_initializer=init
        )
        if (
            args.bias == "matmul"
        ):  # same sums as a broadcast add, whose CPU gradient kernel is very slow
            bias = paddle.matmul(
                ones, paddle.static.create_parameter([1, width], "float32", is_bias=True)
            )
        else:
            bias = paddle.static.create_parameter([width], "float32", is_bias=True)
        x = paddle.matmul(x, weight) + bias
        if depth < len(widths):
            x = paddle.nn.functional.relu(x)
    return paddle.nn.functional.cross_entropy(x, label)


def choose_kernels(args, program):
    if args.blas == "onednn":
        for op in program.global_block().ops:
            # oneDNN's matmul gradient crashes when only one of the two gradients is wanted
            if op.type == "matmul_v2" or (
                op.type == "matmul_v2_grad" and len(op.output_arg_names) == 2
            ):
                op._set_attr("use_mkldnn", True)


def numpy_batches(args, files, limit=None):
    import numpy as np

    rows = []
    for path in files:
        with open(path) as f:
            for line in f:
                t = line.split()
                rows.append((int(t[1]), t[3 : 3 + DENSE], [int(k) for k in t[4 + DENSE :: 2]]))
                if len(rows) == args.batch:
                    yield as_feed(np, rows)
                    rows = []
                    if limit is not None and (limit := limit - 1) == 0:
                        return
    if rows:
        yield as_feed(np, rows)


def as_feed(np, rows):
    label, dense, keys = zip(*rows, strict=False)
    keys = np.array(keys, np.uint64).view(np.int64)
    return {
        "label": np.array(label, np.int64)[:, None],
        "dense": np.array(dense, np.float32),
        **{f"C{i + 1}": keys[:, i : i + 1].copy() for i in range(SLOTS)},
    }


def count_rows(files):
    total = 0
    for path in files:
        with open(path, "rb") as f:
            total += sum(1 for _ in f)
    return total


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def train(paddle, args, exe, program, inputs, loss):
    choose_kernels(args, program)
    rows, result = count_rows(args.files), {}
    if args.mode == "local" and args.engine == "executor":
        batches = list(numpy_batches(args, args.files))

        def one_pass():
            for feed in batches:
                exe.run(program, feed=feed, use_program_cache=True)
    else:
        dataset = open_dataset(paddle, args, inputs, args.threads, args.dataset)
        if args.dataset == "memory":
            result["load_s"] = round(timed(dataset.load_into_memory), 3)

        def one_pass():
            exe.train_from_dataset(program, dataset)

    cpu_before = time.process_time()
    seconds = [timed(one_pass) for _ in range(args.epochs)]
    cpu = time.process_time() - cpu_before
    # Untimed proof that the model learned: loss on the first training batches.
    losses = [
        exe.run(program, feed=feed, fetch_list=[loss.name])[0].item()
        for feed in numpy_batches(args, args.files, 8)
    ]
    return {
        "samples_per_s": round(rows / statistics.median(seconds[1:] or seconds)),
        "first_epoch_samples_per_s": round(rows / seconds[0]),
        "epoch_s": [round(s, 3) for s in seconds],
        "worker_cpu_s": round(cpu, 2),
        "rows": rows,
        **result,
        "train_loss_after": round(statistics.mean(losses), 4),
    }


def run_load(paddle, args):
    inputs, seconds = declare_inputs(paddle), []
    for _ in range(args.epochs):
        dataset = open_dataset(paddle, args, inputs, args.threads, "memory")
        seconds.append(timed(dataset.load_into_memory))
        rows = int(dataset.get_memory_data_size())
        dataset.release_memory()
        del dataset
    return {
        "samples_per_s": round(rows / min(seconds)),
        "rows": rows,
        "seconds": [round(s, 3) for s in seconds],
    }


def run_local(paddle, args):
    inputs = declare_inputs(paddle)
    loss = build_loss(paddle, args, inputs)
    paddle.optimizer.Adam(1e-3, lazy_mode=True).minimize(loss)
    exe = paddle.static.Executor(paddle.CPUPlace())
    exe.run(paddle.static.default_startup_program())
    return train(paddle, args, exe, paddle.static.default_main_program(), inputs, loss)


def run_ps(paddle, args):
    from google import protobuf
    from paddle.distributed import fleet

    if int(protobuf.__version__.split(".")[0]) >= 7:
        sys.exit("Paddle's DistributedStrategy fails with this protobuf; protobuf 4.25.8 works")
    fleet.init()
    inputs = declare_inputs(paddle)
    loss = build_loss(paddle, args, inputs)
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    table = strategy.sparse_table_configs.add()
    table.table_name, table.shard_num = "table", args.shards
    fleet.distributed_optimizer(paddle.optimizer.Adam(1e-3, lazy_mode=True), strategy).minimize(
        loss
    )
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return None
    exe = paddle.static.Executor(paddle.CPUPlace())
    exe.run(paddle.static.default_startup_program())
    if (
        args.merge is not None
    ):  # these flags are not read from the environment, only from the job description
        fleet.fleet._runtime_handle.ps_desc_builder.ps_desc.init_gflags = (
            f"--pserver_push_dense_merge_limit={args.merge}"
            f" --pserver_push_sparse_merge_limit={args.merge}"
        )
    fleet.init_worker()
    result = train(paddle, args, exe, paddle.static.default_main_program(), inputs, loss)
    fleet.stop_worker()
    return result


def child(args):
    import paddle

    paddle.enable_static()
    paddle.seed(1)
    result = {"load": run_load, "local": run_local, "ps": run_ps}[args.mode](paddle, args)
    if args.role == "worker":
        result["worker_peak_rss_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        with open(args.result, "w") as f:
            json.dump({"paddle": paddle.__version__, **result}, f)


# ---- the launcher ----


def environment(args, role):
    math_threads = args.threads if args.mode == "local" and args.engine == "executor" else 1
    env = {
        **os.environ,
        "OMP_NUM_THREADS": str(math_threads),
        "MKL_NUM_THREADS": str(math_threads),
        "OPENBLAS_NUM_THREADS": "1",
        "FLAGS_paddle_num_threads": str(math_threads),
        "CPU_NUM": str(args.threads),
    }
    if args.blas != "stock":
        with open("/proc/cpuinfo") as f:
            cpu = f.read()
        if "AuthenticAMD" in cpu and " avx2 " in cpu:
            env["MKL_DEBUG_CPU_TYPE"] = (
                "5"  # the bundled MKL otherwise takes a slow generic path on AMD
            )
    if args.mode == "ps":
        env.update(
            PADDLE_PSERVERS_IP_PORT_LIST=f"127.0.0.1:{SERVER_PORT}",
            POD_IP="127.0.0.1",
            PADDLE_TRAINER_ENDPOINTS=f"127.0.0.1:{WORKER_PORT}",
            PADDLE_TRAINERS_NUM="1",
            PADDLE_TRAINER_ID="0",
            TRAINING_ROLE="PSERVER" if role == "server" else "TRAINER",
            PADDLE_WITH_GLOO="0",
            PADDLE_PORT=str(SERVER_PORT if role == "server" else WORKER_PORT),
        )
    return env


def launch(args):
    if args.mode == "ps" and [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(
            "ps opens listening sockets; run it as:"
            " unshare -n sh -c 'ip link set lo up; python peer_paddle.py ps DIR'"
        )
    with (
        tempfile.TemporaryDirectory() as work,
        open(os.path.join(work, "log"), "w+", errors="replace") as log,
    ):
        result_path, started = os.path.join(work, "result.json"), []
        argv = [os.path.abspath(a) if a == args.folder else a for a in sys.argv[1:]]
        try:
            for role in ["server", "worker"] if args.mode == "ps" else ["worker"]:
                started.append(
                    subprocess.Popen(
                        [
                            sys.executable,
                            os.path.abspath(__file__),
                            *argv,
                            "--role",
                            role,
                            "--result",
                            result_path,
                        ],
                        env=environment(args, role),
                        cwd=work,
                        stdout=log,
                        stderr=log,
                    )
                )
            while started[-1].poll() is None and not any(p.poll() for p in started):
                time.sleep(0.2)
        finally:
            for process in started:
                process.kill()
                process.wait()
        failed = not os.path.exists(result_path)
        if failed or args.verbose:
            log.seek(0)
            sys.stderr.write(log.read())
        if failed:
            sys.exit("Paddle failed; its output is above")
        with open(result_path) as f:
            result = json.load(f)
    shown = {
        "load": ["pipe", "threads"],
        "ps": ["fc", "batch", "threads", "dataset", "lookup", "blas", "bias", "shards", "merge"],
        "local": ["fc", "batch", "threads", "dataset", "lookup", "blas", "bias", "engine"],
    }[args.mode]
    print(
        json.dumps({"mode": args.mode, **result, **{name: getattr(args, name) for name in shown}})
    )


if __name__ == "__main__":
    arguments = parse_args()
    child(arguments) if arguments.role else launch(arguments)
