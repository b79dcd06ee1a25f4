import datetime
import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from safetensors.numpy import load_file

from slotrain import InputError, Predictor
from tests.support.jobs import COMMAND, wait_until


def typed(row):
    """A row of text, as a program would hold it."""
    return {
        "price": float(row["price"]) if row["price"] else None,
        "views": int(row["views"]),
        "place": np.array(row["place"].split(";"), float),
        "time": datetime.datetime.fromtimestamp(int(row["time"]), datetime.UTC),
        "city": row["city"] or None,
        "noise": int(row["noise"]),
        "item": np.int32(row["item"]),
        "tags": row["tags"].split("|") if row["tags"] else [],
        "seen": [int(item) for item in row["seen"].split("|") if item] or None,
    }


def mixed(rows):
    """Each column holds text and numbers, and `city` holds 7 as a number beside the text 007."""
    rows = [typed(row) | {"time": int(row["time"])} if n % 2 else row for n, row in enumerate(rows)]
    return [row | {"city": 7} if row["city"] == "7" else row for row in rows]


def typed_table(rows):
    columns = pd.DataFrame(map(typed, rows)).astype({"city": "category"})
    table = pa.table(columns)
    return pa.concat_tables([table[:7], table[7:7], table[7:]])


def table_of_views(rows):
    """Text and categories, in the types that Polars hands over."""
    table = pa.Table.from_pylist(rows)
    columns = {name: table[name].cast(pa.string_view()) for name in table.schema.names}
    city = table["city"].combine_chunks().dictionary_encode()
    words = city.dictionary.cast(pa.string_view())
    return pa.table(columns | {"city": pa.DictionaryArray.from_arrays(city.indices, words)})


FORMS = {
    "text": lambda rows: rows,
    "values": lambda rows: list(map(typed, rows)),
    "mixed": mixed,
    "table of text": pa.Table.from_pylist,
    "record batch": pa.RecordBatch.from_pylist,
    "table of views": table_of_views,
    "typed table": typed_table,
    "frame of text": lambda rows: pd.DataFrame(rows, index=range(len(rows), 0, -1)),
    "typed frame": lambda rows: pd.DataFrame(map(typed, rows)).assign(other=object()),
    "mixed frame": lambda rows: pd.DataFrame(mixed(rows)),
}


@pytest.fixture(scope="module")
def predictor(model):
    return Predictor(model)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_rows_scores_as_the_file_does(predictor, shop, model, form):
    expected = shop.scores(model)[:, 0]
    assert expected.std() > 0.1
    np.testing.assert_allclose(predictor.predict(FORMS[form](shop.rows)), expected, 0, 1e-6)


def test_any_number_of_rows_keeps_its_order(predictor, shop):
    scores = predictor.predict(shop.rows)
    assert predictor.predict([]).shape == (0,)
    assert predictor.predict(pa.Table.from_pylist(shop.rows)[:0]).shape == (0,)
    np.testing.assert_allclose(predictor.predict(shop.rows[5]), scores[5:6], 0, 1e-6)
    for many in shop.rows * 8, pa.Table.from_pylist(shop.rows * 8):
        np.testing.assert_allclose(predictor.predict(many), np.tile(scores, 8), 0, 1e-6)
    assert predictor.outputs == ["score"]
    assert set(predictor.inputs) == set(shop.rows[0]) - {"click", "request"}


def test_a_model_of_decimal_keys_reads_them_as_its_files_did(train, clicks, shop, tmp_path):
    train("train.max_steps=5")
    file = clicks.parent / "valid/part-00000"
    rows = [
        {"dense": list(map(float, cells[3:16]))}
        | {f"C{n}": f"0{key}" if n % 2 else int(key) for n, key in enumerate(cells[17::2], 1)}
        for cells in map(str.split, file.read_text().splitlines())
    ]
    predictor = Predictor(tmp_path / "run")
    expected = shop.scores(tmp_path / "run", str(file))[:, 0]
    np.testing.assert_allclose(predictor.predict(rows), expected, 0, 1e-6)
    with pytest.raises(InputError, match="row 0, slot C1: 'Oslo' is not a whole number"):
        predictor.predict(rows[0] | {"C1": "Oslo"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": "cheap"}, "row 4200, slot price: 'cheap' is not a number"),
        ({"views": float("inf")}, "row 4200, slot views: a value is infinite"),
        ({"place": [1, 2, 3]}, "row 4200, slot place: it has 3 values, and should have 2"),
        ({"time": "noon"}, "row 4200, slot hour: 'noon' is neither a Unix time"),
        ({"city": {"name": "Oslo"}}, "slot city: its values cannot be read"),
        ({"city": "\ud800"}, "slot city: its values cannot be read"),
    ],
)
def test_a_bad_value_is_named(predictor, shop, change, message):
    with pytest.raises(InputError, match=message):
        predictor.predict([*shop.rows * 7, shop.rows[0] | change])


def test_input_of_the_wrong_form_is_explained(predictor, shop):
    row = shop.rows[1]
    renamed = {name.replace("city", "citty"): value for name, value in row.items()}
    table = pa.Table.from_pylist([row])
    endless = []
    endless.append(endless)
    for rows, message in (
        ([row, renamed], "row 1 lacks the slot city .*did you mean citty"),
        (pa.Table.from_pylist([renamed]), "the table lacks the slot city.*did you mean citty"),
        (pd.DataFrame([row]).drop(columns="time"), "the data frame lacks time, for hour"),
        (table.append_column("city", [["x"]]), "2 columns named city"),
        ({name: [value] * 2 for name, value in row.items()}, "a dict is one row"),
        ([list(row.values())], "row 0 should be a dict, not list"),
        ("rows.csv", "not str"),
        (row | {"tags": endless}, "slot tags: its values cannot be read"),
        (row | {"item": 1.5}, "1.5 cannot be a key"),
        (row | {"city": True}, "true and false have many spellings"),
    ):
        with pytest.raises(InputError, match=message):
            predictor.predict(rows)


def test_deltas_give_the_model_that_training_had(published, shop, tmp_path):
    def listed(delta, kind, field):
        tensors = load_file(next(delta.glob(f"tables/{kind}-*")))
        return np.concatenate([keys for name, keys in tensors.items() if name.endswith(field)])

    removed = listed(published[1], "state", ".removed")
    assert np.isin(removed, listed(published[2], "weights", ".keys")).sum() >= 12
    # A server gets its own copy of each, and deletes it once it is in use.
    predictor = Predictor(shutil.copytree(published[0], tmp_path / "start"))
    shutil.rmtree(tmp_path / "start")
    for delta in published[1:]:
        before = predictor.predict(shop.rows)
        predictor.update(shutil.copytree(delta, tmp_path / "next"))
        shutil.rmtree(tmp_path / "next")
        assert np.abs(predictor.predict(shop.rows) - before).max() > 0.01
    whole = Predictor(published[0].parents[1] / "model")
    assert predictor.steps == whole.steps
    assert np.array_equal(predictor.predict(shop.rows), whole.predict(shop.rows))
    assert np.array_equal(Predictor(published[-1]).predict(shop.rows), whole.predict(shop.rows))


def test_a_wrong_or_damaged_delta_leaves_the_old_model_in_use(published, shop, tmp_path):
    predictor = Predictor(published[0])
    before = predictor.predict(shop.rows)
    with pytest.raises(InputError, match=r"a delta with another parent.*delta-000001"):
        predictor.update(published[2])
    shutil.copytree(published[1], tmp_path / "delta")
    (file,) = (tmp_path / "delta/tables").glob("weights-*")
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(InputError, match=f"{file.name} is damaged or cut off"):
        predictor.update(tmp_path / "delta")
    assert np.array_equal(predictor.predict(shop.rows), before)
    predictor.update(published[1])
    with pytest.raises(InputError, match="another parent"):
        predictor.update(published[1])


def test_a_call_sees_one_model_while_others_come_and_go(published, shop):
    # More rows than are read at once, so that an update can fall within a call.
    table = pa.Table.from_pylist(shop.rows * 8)
    versions = [Predictor(path).predict(table).tobytes() for path in published]
    predictor, stop, seen = Predictor(published[0]), threading.Event(), set()

    def serve():
        while not stop.is_set():
            seen.add(predictor.predict(table).tobytes())

    with ThreadPoolExecutor(3) as pool:
        servers = [pool.submit(serve) for _ in range(3)]
        try:
            for path, scores in zip(published, versions, strict=True):
                predictor.update(path)
                wait_until(lambda scores=scores: scores in seen, 60)
        finally:
            stop.set()
    for server in servers:
        server.result()
    assert len(seen) == 4 and seen == set(versions)


def test_a_newer_format_is_refused(model, tmp_path):
    file = shutil.copytree(model, tmp_path / "model") / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*upgrade"):
        Predictor(tmp_path / "model")


def test_it_needs_neither_ray_nor_grpc_nor_the_optimizers_state(model, shop, tmp_path):
    shutil.copytree(model, tmp_path / "m", ignore=shutil.ignore_patterns("state-*", "optimizer*"))
    script = (
        f"import sys, slotrain; slotrain.Predictor(sys.argv[1]).predict({shop.rows[0]!r});"
        "sys.exit(len({'ray', 'grpc'} & set(sys.modules)))"
    )
    subprocess.run([*COMMAND[:2], "-c", script, tmp_path / "m"], check=True)
