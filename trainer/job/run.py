"""A job from its file to its summary."""

import contextlib
import dataclasses
import functools
import io
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ruamel.yaml import YAML

from slotrain._compiling import compiling_ahead
from slotrain._memory import explaining_memory
from slotrain._threads import Process
from slotrain.dataset.features.side_tables import side_files
from slotrain.dataset.spec import DataSpec
from slotrain.errors import InputError, SlotrainError
from slotrain.pserver.table.disk import DiskStats
from slotrain.pserver.table.records import TableStats
from slotrain.trainer.config.spec import Job
from slotrain.trainer.job.bottleneck import Circumstances, bottleneck
from slotrain.trainer.job.data import JobData
from slotrain.trainer.job.driver import Driver
from slotrain.trainer.job.follow import Follower
from slotrain.trainer.job.frame_files import Frames, frame_files
from slotrain.trainer.job.interrupts import Interrupts, warn_of_hasty_stop
from slotrain.trainer.job.memory import Footprint, memory_remedy
from slotrain.trainer.job.monitor import Monitor
from slotrain.trainer.job.setup import Setup
from slotrain.trainer.network.saved import MANIFEST, SavedModel
from slotrain.trainer.ops.key_groups import compares_rows
from slotrain.trainer.output.curves import Curves, check_tensorboard
from slotrain.trainer.output.identity import differences, without_secrets
from slotrain.trainer.output.report.page import write_report
from slotrain.trainer.output.run_folder import JOB, MODEL, SUMMARY, RunFolder
from slotrain.trainer.output.state import RunCosts, RunState
from slotrain.trainer.output.status import Status
from slotrain.trainer.runtime import warming
from slotrain.trainer.runtime.base import Runtime
from slotrain.trainer.runtime.local import LocalRuntime
from slotrain.trainer.worker.stopwatch import shares_of

log = logging.getLogger(__name__)

Summary = dict[str, Any]


def run(
    job: Job,
    fresh: bool,
    watch: Callable[[dict[str, Any]], None] = lambda _: None,
    frames: Frames | None = None,
) -> Summary:
    """`watch` sees the status whenever it changes. `frames` take the place of the job's paths."""
    interrupts = Interrupts()
    with interrupts.handled(), contextlib.ExitStack() as stack:
        check_tensorboard(job)
        output = RunFolder(job.output)
        frame_versions: dict[str, Any] = {}
        if frames:
            stack.enter_context(output.locked())
            job, frame_versions = stack.enter_context(frame_files(job, frames, output.folder))
        with compiling_ahead(functools.partial(warming.for_data, job.data.spec)):
            setup = Setup(job, None if fresh else _resumed_data(output))
        identity = setup.identity()
        identity["files"] |= frame_versions
        if not frames:
            stack.enter_context(output.locked())
        if fresh or not output.holds_work():
            costs = RunCosts()
            stack.enter_context(output.starting_over(identity))
        else:
            _refuse_another_job(output, identity)
            if job.follow:
                output.folder.remove(SUMMARY)
            elif finished := output.read_json(SUMMARY):
                log.info("the run in %s has finished already; --fresh starts over", output.folder)
                if not output.folder.has(f"{MODEL}/{MANIFEST}"):
                    log.warning("its model is no longer in %s/%s", output.folder, MODEL)
                return _announced(dict(finished))
            costs = RunCosts.from_status(output.status())
        status = Status(output, watch)
        # The status is the only record of the costs, so its first rewrite must hold it too.
        status.update(**dataclasses.asdict(costs))
        stack.enter_context(status.kept_up())
        stack.enter_context(explaining_memory(memory_remedy(setup)))
        runtime, job = stack.enter_context(_runtime(setup, output, costs.workers))
        status.others = runtime.processes
        data = stack.enter_context(contextlib.closing(JobData(setup, runtime.readers, output)))
        units = _units(job, runtime)
        footprint = Footprint(setup, job)
        footprint.check_here()
        _write_job(output, job)
        recipe, config = setup.recipe(job), setup.store_config(job)
        costs.workers = config.workers
        remote = job.cluster is not None
        with compiling_ahead(lambda: warming.for_training(setup.spec, recipe, config, remote)):
            runtime.launch(recipe, config)
            data.warm_up()
        _tell_places(runtime.processes())
        footprint.check_workers(runtime)
        status.update(state="loading")
        costs.load_seconds = data.load() or costs.load_seconds
        footprint.check_workers(runtime)
        curves = stack.enter_context(contextlib.closing(Curves(output, job.eval.tensorboard)))
        monitor = Monitor(runtime, status, curves, costs)
        driver = Driver(setup, runtime, data, output, monitor, interrupts)
        tables = driver.run(
            Follower(driver, job.follow).train
            if job.follow
            else functools.partial(driver.train_epochs, job.train.epochs)
        )
        curves.store()
        curves.close()
        chunks, processes = data.chunks, runtime.processes()
        compares = compares_rows(setup.graph) is not None
        disk = runtime.parameters.disk_stats() if config.disk else DiskStats()
        facts = len(tables), compares, bool(disk.read_ahead + disk.read_late)
        ran = Circumstances(job, runtime.cores(), units, processes, chunks, *facts)
        summary = _summary(ran, monitor.state, costs, tables)
        if config.disk:
            summary["disk"] = {"hit_rate": disk.hit_rate, **disk._asdict()}
        summary["diagnosis"] = [finding._asdict() for finding in driver.findings]
        try:
            write_report(output, summary, monitor.state.curves, monitor.state.reliability)
        except SlotrainError as error:  # The model is saved, and must not be trained again.
            log.warning("the run has no report: %s", error)
        output.finish(summary)
        return _announced(summary)


def _announced(summary: Summary) -> Summary:
    for finding in summary.get("diagnosis", ()):
        log.warning("%s", finding["message"])
    return summary


@contextlib.contextmanager
def _runtime(setup: Setup, output: RunFolder, workers: int | None) -> Iterator[tuple[Runtime, Job]]:
    """With the job as it is resolved there. `workers` is the number that the run had before."""
    job, cluster = setup.job, setup.job.cluster
    warn_of_hasty_stop()
    if cluster is None:
        with contextlib.closing(LocalRuntime()) as local:
            yield local, setup.resolved(_units(job, local), workers)
        return
    from slotrain._ray.connection import connected

    with contextlib.ExitStack() as stack:
        private = stack.enter_context(connected(cluster.address, cluster.start_timeout_s))
        from slotrain._ray.demand import Demand
        from slotrain.trainer.runtime import capacity
        from slotrain.trainer.runtime.cluster import ClusterRuntime
        from slotrain.trainer.runtime.shared_files import check_shared

        demand = None if private else stack.enter_context(contextlib.closing(Demand()))
        if demand:
            demand.ask(capacity.bundles_of(job))
            capacity.await_first_node(cluster.start_timeout_s)
        paths = [chunk.path for chunk in (*setup.train_chunks, *(setup.valid_chunks or ()))]
        paths += [file.path for file in side_files(setup.spec)]
        check_shared(paths, output.folder, cluster.start_timeout_s)
        runtime = ClusterRuntime(cluster, private, str(output.folder))
        stack.callback(runtime.close)
        resolved = setup.resolved(_units(job, runtime), workers)
        if demand:
            demand.ask(capacity.bundles_of(resolved))
        capacity.tell_start(resolved, job.train.workers == "auto", may_grow=not private)
        yield runtime, resolved


def _units(job: Job, runtime: Runtime) -> int:
    return runtime.gpus() if job.train.device == "gpu" else runtime.cores()


def _tell_places(processes: list[Process]) -> None:
    for host in sorted({process["host"] for process in processes}):
        roles = Counter(process["role"] for process in processes if process["host"] == host)
        counts = ", ".join(f"{count} {role}" for role, count in roles.items())
        log.info("processes started on %s: %s", host, counts)


def _resumed_data(output: RunFolder) -> DataSpec | None:
    for folder in output.checkpoints():
        with contextlib.suppress(InputError):
            return SavedModel(folder).description.data
    return None


def _refuse_another_job(output: RunFolder, identity: dict[str, Any]) -> None:
    if changes := differences(output.identity(), identity):
        raise InputError(
            f"{output.folder} holds a run of another job:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "Choose another output, or start over with --fresh"
        )


def _write_job(output: RunFolder, job: Job) -> None:
    yaml, text = YAML(typ="safe", pure=True), io.BytesIO()
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.default_flow_style = False
    yaml.dump(without_secrets(job.to_json()), text)
    output.folder.write(JOB, text.getvalue())


def _summary(
    ran: Circumstances, state: RunState, costs: RunCosts, tables: dict[str, TableStats]
) -> Summary:
    job, rows = ran.job, state.position.ledger.to_json()
    missing_dense, unmatched = rows.pop("missing_dense"), rows.pop("unmatched")
    summary: Summary = {
        "rows": rows | {"replayed": costs.replayed},
        "steps": state.position.step,
        "keys": sum(table.keys for table in tables.values()),
        "restarts": costs.restarts,
        "recovery_seconds": costs.recovery_seconds,
        "load_seconds": costs.load_seconds,
        "train_seconds": costs.train_seconds,
        "rows_per_second": rows["trained"] / costs.train_seconds if costs.train_seconds else 0.0,
        "valid": state.best or state.valid,
        "workers": costs.workers,
        "missing_dense_values": missing_dense,
        "unmatched_keys": unmatched,
    }
    reading_s = costs.load_seconds * (costs.workers or 1)
    summary["time"] = shares = shares_of(reading_s, costs.seconds)
    summary["bottleneck"] = bottleneck(shares, ran)
    if job.follow:
        summary["partitions"] = state.partitions
    if job.train.early_stopping:
        summary["best_step"] = state.best_step
    if job.train.mode == "async":
        mean = state.staleness_sum / max(state.staleness_steps, 1)
        summary["staleness"] = {"mean": mean, "max": state.staleness_max}
    return summary | {"tables": {name: table._asdict() for name, table in tables.items()}}
