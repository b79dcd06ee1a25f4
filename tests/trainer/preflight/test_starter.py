"""`slotrain init`: what it guesses, and that its job trains as it stands."""

import datetime
import gzip
import json
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from slotrain import run_job
from slotrain.dataset.survey import binaries
from slotrain.errors import InputError
from slotrain.trainer.config.loading import load_job
from slotrain.trainer.preflight.starter import starter_job
from tests.support.jobs import slotrain
from tests.support.parsing import read
from tests.support.tables import TWINS, framed, write_records

WRITERS = {
    "multislot": "1 {y} 1 {x} 2 {a} {b}",
    "slot_value": "click:{y} x:{x} 7:{a} 7:{b}",
    "value_slot": "{y}:1 {x}:2 {a}:3 {b}:3",
    "paddle_ctr_svm": "req{n} 1 {y} {a}:6002 {b}:6002 {x}:6003",
    "paddle_ctr_csv": "{y} {x} {a},{b}",
    "csv": "{y}, {x}, w{a}|w{b}",
}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(count=200):
    rng = random.Random(0)
    for n in range(count):
        a, b = rng.randrange(20), rng.randrange(20)
        yield {"n": n, "y": int(rng.random() < 0.3), "x": f"{rng.random():.3f}", "a": a, "b": b}


def write(pattern, header="", count=200, name="data"):
    with open(name, "w", newline="") as file:
        file.write(header + "".join(pattern.format(**row) + "\n" for row in rows(count)))
    return name


def started(*paths, label=None):
    with open("job.yaml", "w") as file:
        file.write(starter_job(list(map(str, paths)), label))
    return load_job("job.yaml")


def kinds(job):
    return {slot.name: slot.kind for slot in job.data.slots}


@pytest.mark.parametrize("name", WRITERS)
def test_format_and_slots_are_worked_out(name):
    job = started(write(WRITERS[name]))
    assert job.data.format == name
    assert sorted(kinds(job).values()) == ["dense", "label", "sparse"]
    found = read(job.data.spec, "data")
    label, sparse = job.data.layout.labels[0].name, job.data.layout.sparse[0].name
    assert found.column(label) == [[row["y"]] for row in rows()]
    assert set(map(len, found.column(sparse))) == {2}


def test_criteo_uses_its_built_in_slots():
    line = "\t".join(["{a}"] * 13 + ["ab{b}"] * 26)
    assert started(write("{y}\t" + line)).data.format == "criteo"
    with pytest.raises(InputError, match="no label"):
        started(write(line))


def test_kinds_of_column():
    header = "request,clicked,city,price,purchase,event_time,empty,row\n"
    job = started(write("r{n},{y},{a},{a}{x},{y},17000{n:05},,{n}", header))
    assert kinds(job) == {
        **{"request": "id", "clicked": "label", "city": "sparse", "price": "dense"},
        **{"purchase": "skip", "event_time": "sparse", "event_time_hour": "sparse"},
        **{"empty": "skip", "row": "id"},
    }


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("\ufefflabel;x;a\r\n", "{y};0,{a}5;{b}\r"),
        ("Clicks,,\n,,\nlabel,x,a\n", "{y},{x},{b}\n,,"),
        ("Clicks of March\nlabel\tx\ta\n", "{y}\t{x}\t{b}"),
        ("label,x,a\n", '{y},{x},"two\nlines {b}"'),
        ("label x a\n", "{y} {x} w{b}"),
    ],
)
def test_files_as_people_save_them(header, pattern):
    job = started(write(pattern, header))
    assert kinds(job) == {"label": "label", "x": "dense", "a": "sparse"}
    found = read(job.data.spec, "data")
    assert (len(found.rows), found.rejected) == (200, [])


def test_a_word_among_numbers_is_pointed_out():
    job = started(write("{y},{x},{a},{x}", "label,price,a,b\n1,#DIV/0!,1,inf\n"))
    assert (kinds(job)["price"], kinds(job)["b"]) == ("skip", "dense")
    assert "#DIV/0!" in starter_job(["data"], None)


def test_sorted_parquet_of_many_types(monkeypatch):
    monkeypatch.setattr(binaries, "_SAMPLE_VALUES", 500)
    columns = {
        "label": [False] * 900 + [True] * 100,
        "view": pa.array(["a", "b"] * 500, pa.string_view()),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.full((1000, 3), 0.5)),
        "bytes": [b"\xff", b"\xfe"] * 500,
        "record": [{"a": 1}] * 1000,
    }
    pq.write_table(pa.table(columns), "data")
    job = started("data")
    assert list(kinds(job).values()) == ["label", "sparse", "dense", "sparse", "sparse"]
    assert "record.a" in kinds(job)
    assert read(job.data.spec, "data").column("tensor") == [[0.5] * 3] * 1000
    assert "0.0% of" not in starter_job(["data"], None).replace("10.0%", "")


def test_names_stay_text():
    names = [
        "no",
        "007",
        "a: b # c",
        "*x",
        "it's \\ é\x1b\u2028",
        "1",
        "2",
        "3",
        "C01",
        "C02",
        "C03",
    ]
    table = {"label": [0, 1] * 20} | {name: [*"abcd"] * 10 for name in names}
    pq.write_table(pa.table(table), "./odd: #name")
    job = started("odd: #name")
    assert list(kinds(job)) == list(table) and job.data.train == "odd: #name"


def test_unclear_label_is_asked_for():
    write("{a},{y},k{y},{x}", "a,mobile,income,x\n")
    with pytest.raises(InputError, match=r"--label; .*mobile .*income \('k"):
        started("data")
    with pytest.raises(InputError, match="did you mean income"):
        started("data", label="incom")
    assert started("data", label="income").data.layout.labels[0].positive == "k1"
    assert 8 <= started("data", label="a").data.layout.labels[0].threshold <= 12
    assert kinds(started(write("{a},{y},k{y},{x}"), label="1"))["c1"] == "label"


def test_files_that_cannot_start_a_job():
    with pytest.raises(InputError, match="no rows"):
        started(write("", count=0))
    with pytest.raises(InputError, match="none of the known formats"):
        started(write("word{n}"))
    with pytest.raises(InputError, match="not laid out like"):
        started(write(WRITERS["csv"], name="one"), write(WRITERS["multislot"], name="two"))


def test_init_then_check_on_the_command_line(tmp_path):
    write("{a},{y},{x}", "a,mobile,x\n")
    printed = slotrain("init", "data", "--label", "mobile", cwd=tmp_path).stdout
    (tmp_path / "job.yaml").write_text(printed)
    assert "click rate of mobile" in slotrain("check", "job.yaml", cwd=tmp_path).stdout
    write("{a},{y},x", "a,mobile,x\n")
    assert "line 2, slot x" in slotrain("check", "job.yaml", cwd=tmp_path, status=2).stderr


def logistic_regression_auc(features, labels, held_out):
    """The best of several strengths of L2, fitted by Newton's method."""
    x, y, best = features[:-held_out], labels[:-held_out], 0
    for l2 in 0.3, 3, 30:
        weights = np.zeros(x.shape[1])
        for _ in range(6):
            p = 1 / (1 + np.exp(-x @ weights))
            curvature = (x.T * (p * (1 - p))) @ x + l2 * np.eye(len(weights))
            weights -= np.linalg.solve(curvature, x.T @ (p - y) + l2 * weights)
        scores, truth = features[-held_out:] @ weights, labels[-held_out:]
        best = max(best, np.mean(scores[truth][:, None] > scores[~truth]))
    return best


def test_a_few_thousand_rows_come_near_logistic_regression():
    rng, count, sizes = np.random.default_rng(0), 4000, (5, 30, 200)
    codes = np.stack([rng.integers(size, size=count) for size in sizes], 1)
    price = rng.normal(50, 10, count)
    columns = [np.eye(size)[codes[:, at]] for at, size in enumerate(sizes)]
    features = np.column_stack([*columns, (price - 50) / 10])
    labels = rng.logistic(size=count) < features @ rng.normal(0, 0.7, features.shape[1]) - 1
    lines = [
        f"{y:d},{a},{b},{c},{x:.2f}\n"
        for y, (a, b, c), x in zip(labels.tolist(), codes, price, strict=True)
    ]
    with open("clicks.csv", "w") as file:
        file.writelines(["click,site,ad,user,price\n", *lines])
    started("clicks.csv")
    auc = run_job("job.yaml")["valid"]["auc"]
    assert auc > logistic_regression_auc(features, labels, count // 10) - 0.02 > 0.7


def test_other_tools_files_train(real_data):
    paths = [path for path in (real_data / "formats").iterdir() if "unlabelled" not in path.name]
    assert len(paths) >= 8
    for path in paths:
        started(path)
        ledger = run_job("job.yaml")["rows"]
        assert ledger["trained"] and not ledger["rejected"], path.name


def test_files_that_were_joined_with_their_headers():
    with open(write("{y},{x},{a}", "\ufeffclick,x,ad\n"), "r+") as file:
        file.write(file.read())
    assert kinds(started("data")) == {"click": "label", "x": "dense", "ad": "sparse"}


def test_the_job_still_learns_on_a_second_day():
    for day in 0, 1:
        with open(f"day{day}.csv", "w") as file:
            file.write("click,site,ad\n")
            for n in range(500):
                file.write(f"{(n + (n % 13 == 0)) % 2},{n % 3},{n % 20 + 20 * day}\n")
    started("day0.csv")
    first = run_job("job.yaml")["valid"]["logloss"]
    overrides = ["data.train=day1.csv", "train.init_from=runs/day0/model", "output=second"]
    assert run_job("job.yaml", overrides)["valid"]["logloss"] < 1.2 * first < 0.5


def test_printed_lists_are_read_or_skipped_with_the_reason(tmp_path):
    rows = (
        f'{n % 2},"{[n % 3, n % 5]}","{list("ab"[: n % 3])}",{np.array([n / 99, 0.5])},[1 ... 9]\n'
        for n in range(100)
    )
    (tmp_path / "rows.csv").write_text("label,seen,tags,pair,cut\n" + "".join(rows))
    job = started("rows.csv")
    assert list(kinds(job).values()) == ["label", "sparse", "sparse", "dense", "skip"]
    found = read(job.data.spec, "rows.csv")
    assert (found.rows[4]["seen"], found.rows[99]["pair"], found.rejected) == ([1, 4], [1, 0.5], [])
    assert "no whole lists" in starter_job(["rows.csv"], None)


@pytest.mark.parametrize("name", TWINS)
def test_nested_records_are_worked_out(name, tmp_path):
    records = [
        {"click": row["y"], "user": {"city": f"c{row['a']}", "x": float(row["x"])} if n else None}
        | {"seen": [{"item": row["a"]}, {"item": row["b"]}], "at": f"2024/03/{row['a'] + 1} 20:15"}
        for n, row in enumerate(rows())
    ]
    if name == "tfrecord":
        del records[0]["user"]
    job = started(write_records(name, records, tmp_path / "data"))
    assert job.data.format == name
    assert kinds(job) == {
        **{"click": "label", "user.city": "sparse", "user.x": "dense", "seen.item": "sparse"},
        **{"at": "sparse", "at_hour": "sparse"},
    }
    assert read(job.data.spec, "data").column("at_hour") == [[20]] * 200
    if name == "tfrecord":
        plain = starter_job(["data"], None)
        (tmp_path / "data").write_bytes(gzip.compress((tmp_path / "data").read_bytes()))
        assert starter_job(["data"], None) == plain


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (json.dumps([{"y": 1, "a": 2}] * 9), "one JSON document"),
        (json.dumps({"rows": [{"y": 1, "a": 2}] * 9}, indent=1), "one JSON document"),
        ("{'y': 1, 'a': 2}\n" * 9, "dicts as Python prints them"),
        ("[1, 2, 3]\n" * 9, "a JSON array on each line"),
        ('<?xml version="1.0"?>\n' + '<row y="1"/>\n' * 9, "XML"),
        ("% clicks\n@RELATION a\n@DATA\n" + "1,2\n0,3\n" * 99, "ARFF"),
        ("1::1193::5::978300760\n" * 9, "`::`"),
        ("| y | a |\n|---|---|\n" + "| 1 | 2 |\n" * 9, "a table drawn"),
        ("INSERT INTO t VALUES (1, 2);\n" * 9, "SQL"),
        ("version https://git-lfs.example/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (pickle.dumps({"y": [1, 0]}), "a Python pickle"),
        (b"Obj\x01\x04\x16avro.schema,a,b\n" * 9, "an Avro file"),
        (b"1,2\n" + random.Random(0).randbytes(9999), "binary data"),
        (framed(b"\n\x02\n\0") * 9, "have no features"),
        (framed(b"\x12\0") * 9, "SequenceExample"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_other_kinds_of_file_are_called_what_they_are(tmp_path, content, kind):
    (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(InputError, match=kind):
        started("data")


@pytest.mark.parametrize(
    ("delimiter", "titles", "settings"),
    [
        (",", ['"say \\"hi\\""', '"24\\" screen, black"'], {"quoting": "backslash"}),
        (",", ['"24\\"\nscreen"', '"a, b"'], {"quoting": "backslash", "multiline": True}),
        ("\t", ['"Weird Al', '24" screen'], {"quoting": "none"}),
        ("\t", ['24" screen', '"a ""b"""'], {}),
        (",", ['"C:\\"', '"a, b"'], {}),
    ],
)
@pytest.mark.parametrize("every", [3, 1000])
def test_the_quoting_is_worked_out(tmp_path, delimiter, titles, settings, every):
    cells = [
        (n % 3 % 2, titles[n // every % 2] if n % every == 1 else "a", n % 7) for n in range(3000)
    ]
    lines = [delimiter.join(map(str, row)) + "\n" for row in [("click", "title", "user"), *cells]]
    (tmp_path / "data").write_text("".join(lines))
    spec = started("data").data.spec
    assert spec.model_dump(include={"quoting", "multiline"}, exclude_defaults=True) == settings
    found = read(spec, "data")
    assert (len(found.rows), found.rejected, found.notes) == (3000, [], [])


@pytest.mark.parametrize("header", ["", "\t".join(["y", *map("f{}".format, range(39))]) + "\n"])
def test_lines_that_lost_their_last_tabs(tmp_path, header):
    lines = [
        "\t".join([str(row["y"]), *["5"] * 13, *[f"a{row['a']:07}"] * (26 - row["b"] % 3)])
        for row in rows()
    ]
    (tmp_path / "data").write_text(header + "\n".join(lines))
    spec = started("data").data.spec
    assert (spec.format, spec.short_lines) == ("csv" if header else "criteo", True)
    assert len(read(spec, "data").rows) == 200


@pytest.mark.parametrize(
    ("name", "time_format", "guessed"),
    [
        ("when", "%Y/%m/%d %H:%M:%S", True),
        ("hour", "%y%m%d%H", True),
        ("date", "%Y%m%d", True),
        ("time", "%Y%m%d%H%M%S", True),
        ("when", "%m/%d/%Y %H:%M", True),
        ("when", "%m/%m/%Y", False),
    ],
)
def test_a_time_format_is_written_unless_only_the_user_can_tell(
    tmp_path, name, time_format, guessed
):
    times = [datetime.datetime(2014, 10, 1) + datetime.timedelta(hours=7 * n) for n in range(99)]
    lines = [f"{n % 5 % 2},{n % 7},{time:{time_format}}\n" for n, time in enumerate(times)]
    (tmp_path / "data").write_text(f"click,ad,{name}\n" + "".join(lines))
    spec = started("data").data.spec
    if guessed:
        assert read(spec, "data").column(name) == [[time.weekday()] for time in times]
    else:
        assert '"%d/%m/%Y" or "%m/%d/%Y"' in starter_job(["data"], None)


def test_a_long_tail_keeps_its_sign():
    rng, count = np.random.default_rng(0), 2000
    sizes, signs = rng.lognormal(2, 2, count), rng.choice([-1, 1], count)
    columns = {
        "label": rng.integers(2, size=count),
        "spend": sizes,
        "both": sizes * signs,
        "whole": (sizes * signs).astype(int),
        "few": sizes * np.where(np.arange(count) % 200, 1, -1),
        "normal": rng.normal(0, 9, count),
        "longitude": rng.normal(-74, 0.1, count) * (np.arange(count) % 200 > 0),
    }
    pq.write_table(pa.table(columns), "data")
    transforms = [slot.transform for slot in started("data").data.slots]
    assert transforms == [None, "log1p", *["signed_log1p"] * 3, *["standardize"] * 2]


@pytest.mark.parametrize("name", ["parquet", "jsonl"])
def test_the_vectors_of_spark_are_numbers_or_weighted_keys(name, tmp_path):
    records = [
        {
            "label": row["y"],
            "few": {"type": 1, "size": None, "indices": None, "values": [0.5, float(row["x"])]},
            "many": {"type": 0, "size": 2**18, "indices": [row["a"]], "values": [float(row["x"])]},
        }
        for row in rows()
    ]
    _, few, many = started(write_records(name, records, tmp_path / "data")).data.slots
    assert (few.kind, few.shape, many.name, many.weights) == (
        "dense",
        2,
        "many.indices",
        "many.values",
    )


@pytest.mark.parametrize("name", ["__index_level_0__", "Unnamed: 0"])
def test_the_row_index_of_pandas_is_no_feature(name):
    rows = np.arange(100)
    pq.write_table(pa.table({"label": rows // 50, "site": rows % 7, name: rows}), "rows.parquet")
    (line,) = (
        line for line in slotrain("init", "rows.parquet").stdout.splitlines() if name in line
    )
    assert "kind: skip" in line
