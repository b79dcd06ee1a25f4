"""Truth values and times as keys: each as the text that the model knows it by.

Each writer of files spells them its own way, and each spelling has its own key.
"""

import datetime
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from slotrain.dataset.formats.arrays import flattened, in_lists
from slotrain.dataset.formats.convert import key_of_text
from slotrain.dataset.slots import Slot
from slotrain.errors import InputError

SPELLED_CLASSES = bool, np.bool_, datetime.date, datetime.time

#: By Arrow's text. The first is what a Parquet file gives.
_TRUTHS = {"true": ["1", "True", "true", "TRUE"], "false": ["0", "False", "false", "FALSE"]}
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)? ?(\d\d:\d\d:\d\d)?(?:\.(\d*?)0*)?(Z|[-+]\d{4})?")
_TEXTS_KEPT = 4096


def has_spellings(kind: Any) -> bool:
    """Whether a column of this type holds such values."""
    kind, types = flattened(pa.nulls(0, kind))[0].type, pa.types
    checks = types.is_boolean, types.is_timestamp, types.is_date, types.is_time
    return any(check(kind) for check in checks)


class Speller:
    """For one slot. Any number of threads may share one."""

    def __init__(self, slot: Slot, from_csv: bool, has_row: Callable[[Slot, int], bool]) -> None:
        self._slot, self._from_csv = slot, from_csv
        # A bound method would make a cycle, which keeps a replaced model's tables in memory.
        self._known = functools.lru_cache(_TEXTS_KEPT)(functools.partial(_find, slot, has_row))

    def column(self, column: Any) -> Any:
        values, offsets = flattened(column)
        coded = values.cast(pa.string()).dictionary_encode()
        texts = pa.array(map(self._text, coded.dictionary.to_pylist()), pa.string())
        return in_lists(texts.take(coded.indices), offsets)

    def values(self, values: list[Any]) -> list[Any]:
        """Those of other classes, and a missing time, stay as they are."""
        return [
            self._text(pa.scalar(value).cast(pa.string()).as_py())
            if isinstance(value, SPELLED_CLASSES) and value == value
            else value
            for value in values
        ]

    def _text(self, written: str) -> str:
        """For a value as Arrow writes it."""
        if known := self._known(written):
            return known
        if written in _TRUTHS and self._from_csv and not any(map(self._known, _TRUTHS)):
            raise InputError(
                f"slot {self._slot.name}: true and false have many spellings, and the model knows"
                " none of the usual ones; give the text that the training files held"
            )
        return _spellings(written)[0]


def _find(slot: Slot, has_row: Callable[[Slot, int], bool], written: str) -> str | None:
    return next((text for text in _spellings(written) if has_row(slot, key_of_text(text))), None)


def _spellings(written: str) -> list[str]:
    """That of a Parquet file of the same type comes first."""
    if not (found := _TIME.fullmatch(written)):
        return _TRUTHS.get(written, [written])
    day, clock, fraction, zone = found.groups("")
    time = f"{day} {clock or '00:00:00'}".strip()
    endings = [f".{fraction:0<{n}}" if n else "" for n in (0, 3, 6, 9) if len(fraction) <= n]
    pandas_zone = "+00:00" if zone == "Z" else zone and f"{zone[:3]}:{zone[3:]}"
    texts = [time + ending + own for ending in endings for own in (pandas_zone, zone)]
    is_date = day and time.endswith("00:00:00") and not fraction
    return list(dict.fromkeys([written, *texts, *[day] * bool(is_date)]))
