"""The quick way through JSON, held to the plain one."""

import json

import numpy as np
import orjson
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slotrain.errors import InputError
from slotrain.trainer.server.bodies import object_in
from slotrain.trainer.server.skimming import skimmed

KEYS = "columns", "context", "rows"
EDGES = [sign * (2**bits + step) for sign in (1, -1) for bits in (63, 64) for step in (-1, 0, 1)]
integers = st.sampled_from(EDGES) | st.integers(-9, 9) | st.integers(0, 10**22)
texts = st.text('[]{}"\\1,é', max_size=4)
values = st.recursive(
    st.lists(integers, max_size=3) | integers | texts | st.sampled_from([None, True, 1.5]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)
columns = st.dictionaries(texts, st.lists(integers, max_size=3) | values, min_size=1, max_size=3)
bodies = st.dictionaries(st.sampled_from(KEYS), columns | st.lists(columns, max_size=2), min_size=1)


def depth_of(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, inner), default=0) if isinstance(value, dict | list) else 0


def quickly(text):
    """As text, in which 1, 1.0 and true differ."""
    return json.dumps(object_in(text, KEYS), default=np.ndarray.tolist)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(bodies, st.sampled_from([None, 1, "\t"]))
@example({"columns": {str(n): [n + 5] for n in range(1500)}}, None)
@example({"columns": {str(n): [edge] for n, edge in enumerate(EDGES)}}, None)
def test_skimming_changes_nothing(body, indent):
    text = json.dumps(body, indent=indent, ensure_ascii=False).encode()
    assert skimmed(text).depth == depth_of(body)
    assert quickly(text) == json.dumps(orjson.loads(text))


def test_columns_of_integers_come_as_arrays():
    found = object_in(b'{"columns": {"a": [18446744073709551615, 0], "b": [ -1 ,2 ]}}', KEYS)
    assert {name: own.dtype for name, own in found["columns"].items()} == {"a": "u8", "b": "i8"}


@pytest.mark.parametrize("column", ["[1,]", "[01]", "[-]", "[1 2]", "[+1]", "[1,,2]", "[1}", "[1"])
def test_a_fault_in_a_column_is_placed_in_the_text_as_it_came(column):
    text = f'{{"columns": {{"a": [1, 2, 3, 4, 5], "b": {column}}}}}'
    with pytest.raises(ValueError) as plain:
        json.loads(text)
    with pytest.raises(InputError) as ours:
        quickly(text.encode())
    assert str(ours.value).endswith(str(plain.value))


def test_a_body_that_is_cut_off_anywhere_is_refused():
    text = b'{"context": {"a\\\\\\"": [-12345678901234567]}, "columns": {"b": [1, 2]}}'
    quickly(text)
    for end in range(len(text)):
        with pytest.raises(InputError, match="not JSON"):
            quickly(text[:end])
