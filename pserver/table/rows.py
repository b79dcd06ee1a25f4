"""What a table's settings make of its rows: their cells, their bytes, and the kernels' fields."""

import hashlib
from typing import Any

from slotrain.pserver.config import StoreConfig, TableConfig
from slotrain.pserver.kernels import layout
from slotrain.pserver.kernels.optimizers import OPTIMIZERS
from slotrain.pserver.table.checks import Shapes
from slotrain.pserver.table.records import WAITING_CELLS, WEIGHTS


def state_floats(table: TableConfig) -> int:
    settings = table.settings
    return 0 if settings.frozen else OPTIMIZERS[settings.optimizer.name].state_floats(table.width)


def cell_count(table: TableConfig, waiting: bool) -> int:
    return WAITING_CELLS if waiting else WEIGHTS + table.width + state_floats(table)


def _state_parts(table: TableConfig) -> tuple[int, int]:
    """The floats that belong to single weights, and to the row as a whole."""
    of_row = state_floats(table.model_copy(update={"width": 0}))
    return state_floats(table) - of_row, of_row


def row_bytes(table: TableConfig) -> int:
    """Of a record as it is stored. Outside the tables its cells are always float32."""
    if table.settings.precision == "fp32":
        return 4 + 4 * cell_count(table, False)
    of_weights, of_row = _state_parts(table)
    return layout.WEIGHTS + 4 * (-(-table.width // 2) + -(-of_weights // 2) + of_row)


def record_shapes(config: StoreConfig) -> Shapes:
    """Of exchanges in which keys travel with their whole records."""
    return Shapes(config.tables, 0, [1 + cell_count(table, False) for table in config.tables])


def describe(table: TableConfig, seed: int) -> tuple[Any, ...]:
    """The fields of `layout.TABLE`."""
    settings, optimizer = table.settings, table.settings.optimizer
    own = [getattr(optimizer, name) for name in OPTIMIZERS[optimizer.name].defaults]
    salt = hashlib.sha256(f"{seed}/{table.name}".encode()).digest()[:8]
    fields = {
        **settings.model_dump(),
        "width": table.width,
        "row_bytes": row_bytes(table),
        "is_half": settings.precision == "fp16",
        **dict(zip(("half_state", "row_state"), _state_parts(table), strict=True)),
        "optimizer": list(OPTIMIZERS).index(optimizer.name),
        "salt": int.from_bytes(salt, "little", signed=True),
        "lr": optimizer.lr,
        "l2": optimizer.l2,
        **{f"own{i}": value for i, value in enumerate(own)},
    }
    return tuple(fields.get(name, 0) for name in layout.TABLE.names or ())
