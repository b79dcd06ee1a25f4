"""Compiling ahead of the first step."""

from slotrain.pserver.config import StoreConfig
from slotrain.pserver.kernels import bulk, halves, loans
from slotrain.pserver.snapshots.saved_tables import saved_kernels
from slotrain.pserver.table.channel import stage_kernel
from slotrain.pserver.table.disk import disk_kernels
from slotrain.pserver.table.partition import exchange_kernel
from slotrain.pserver.table.tables import bulk_kernel


def warm_up(config: StoreConfig, remote: bool = False) -> None:
    """Compile, or load from the cache, the kernels that training and saving will call."""
    stage_kernel()
    exchange_kernel()
    evicts = any(table.settings.evicts for table in config.tables)
    for kernel in bulk.scan, bulk.scan_copies, bulk.read, *(bulk.remove, bulk.score) * evicts:
        bulk_kernel(kernel)
    if any(table.settings.precision == "fp16" for table in config.tables):
        bulk_kernel(halves.convert)
    if config.disk:
        disk_kernels()
    if remote:
        # Servers may have to load a checkpoint, and should not each compile for it.
        bulk_kernel(bulk.insert)
        bulk_kernel(loans.move_records)
        from slotrain.pserver.rpc.relay import relay_kernels

        relay_kernels()


def warm_up_saved() -> None:
    """The same for saved tables: to resume from them, and to score with them."""
    bulk_kernel(bulk.insert)
    saved_kernels()
