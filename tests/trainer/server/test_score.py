"""What `/score` takes, refuses and counts."""

import gzip
import itertools
import json

import numpy as np
import pytest
import tritonclient.http as triton

from slotrain import Predictor
from slotrain.trainer.server.limits import BODY_BYTES_MAX, NAMES_MAX, NESTING_MAX, ROWS_MAX
from tests.support.served import (
    COLUMNS,
    CONTEXT,
    ODD,
    REQUEST,
    ROWS,
    SLOTS,
    USERS,
    Served,
    client_of,
    inputs_of,
    publish_days,
    reply_on,
)

SPELLED_OUT = [CONTEXT | row for row in ROWS]
POST = b"POST /score HTTP/1.1\r\nhost: here\r\n"


def with_columns(**columns):
    return {"context": CONTEXT, "columns": COLUMNS | columns}


def without(mapping, name):
    return {key: value for key, value in mapping.items() if key != name}


@pytest.mark.parametrize(
    "request_",
    [
        REQUEST,
        {"context": CONTEXT, "rows": ROWS},
        {"rows": SPELLED_OUT, "context": None, "columns": None},
        {"columns": {name: [row[name] for row in SPELLED_OUT] for name in SPELLED_OUT[0]}},
        with_columns(price=[0.5, float("nan"), "2", 1.5], item_id=["1", 2.0, 3, "1000000"]),
        with_columns(tags=["a|b", None, "c", "a|b|c"], unread=[{}, 1, "[[", None]),
        {"context": CONTEXT, "columns": without(COLUMNS, "item_id") | {"item": COLUMNS["item_id"]}},
    ],
)
def test_every_form_gives_the_predictors_scores(server, updates, expected, request_):
    assert server.score(request_) == expected(updates[2])


def test_keys_keep_all_64_bits(server, predictor):
    users, context = [*USERS, -1, str(USERS[2])], without(SPELLED_OUT[0], "user")
    scores = server.score({"context": context, "columns": {"user": users}})["scores"]
    assert scores == pytest.approx(predictor.predict([context | {"user": u} for u in users]))
    assert len(set(scores)) == len(USERS)
    assert scores[-2:] == [scores[0], scores[2]]


def test_no_rows_get_no_scores(server):
    for form in {"rows": []}, {"columns": {name: [] for name in COLUMNS}}:
        assert server.score({"context": CONTEXT} | form)["scores"] == []


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not JSON"),
        (b'{"rows": [\xff]}', "not JSON"),
        (b"[]", "the body should be an object, not a list"),
        ({"context": CONTEXT}, "either rows or columns"),
        (REQUEST | {"rows": ROWS}, "either rows or columns"),
        ({"contxt": CONTEXT, "rows": ROWS}, "unknown key 'contxt'; did you mean context?"),
        ({"rows": SPELLED_OUT[0]}, "rows should be a list, not an object"),
        ({"rows": [SPELLED_OUT[0], 3]}, "row 1 should be a dict"),
        ({"rows": [SPELLED_OUT[0], ROWS[1]]}, "row 1 lacks the slot user"),
        ({"columns": COLUMNS}, "lacks the slot user"),
        ({"columns": {}}, "columns is empty"),
        (REQUEST | {"context": []}, "context should be an object"),
        (REQUEST | {"fetch": "score"}, "fetch should be a list"),
        (REQUEST | {"fetch": ["scor"]}, "did you mean score?"),
        (with_columns(user=[7] * 4), "the context both have user"),
        (REQUEST | {"context": CONTEXT | {"user": 1.5}}, "the context, slot user"),
        (with_columns(price=3), "the column price should be a list"),
        (with_columns(tags=["a"] * 3), "row 3, slot tags: its column has 3 values"),
        (with_columns(price=[1, 2, "dear", 4]), "row 2, slot price"),
        (with_columns(price=[1, float("inf"), 3, 4]), "row 1, slot price"),
        (with_columns(item_id=[1, 2, 3, 1.5]), "row 3, slot item"),
        (with_columns(item_id=[1, 2, {"a": 1}, 4]), "row 2, slot item"),
        (with_columns(item_id=[None, {"a": 1}, None, None]), "row 1, slot item"),
        (with_columns(item_id=["a", "\ud800", "c", "d"]), "not JSON"),
        # Past 64 bits the parser gives a float, which must never pass for a key.
        (with_columns(item_id=[1, 2**64, 3, 4]), "row 1, slot item"),
        (with_columns(item_id=[2**63, "a", 2**64 + 1, 4]), "row 2, slot item"),
        (with_columns(tags=[[], ["a"], ["a", -(2**63) - 1], []]), "row 2, slot tags"),
    ],
)
def test_a_bad_request_is_explained(server, body, message):
    status, reply = server.ask("/score", body)
    assert status == 400 and message in reply["error"], reply


def test_nesting_is_limited_but_brackets_in_text_do_not_count(server):
    def nested(depth):
        unread = json.loads("[" * (depth - 3) + "]" * (depth - 3))
        return {"rows": [SPELLED_OUT[0] | {"a": "\\", "b": '"' + "[" * 99, "unread": unread}]}

    assert server.ask("/score", nested(NESTING_MAX))[0] == 200
    for body in nested(NESTING_MAX + 1), b"[" * 10**6:
        status, reply = server.ask("/score", body)
        assert status == 400 and f"nested {NESTING_MAX} deep" in reply["error"]


def test_rows_are_limited(server):
    context = without(SPELLED_OUT[0], "price")
    for count, status in (ROWS_MAX, 200), (ROWS_MAX + 1, 413):
        for form in {"columns": {"price": [1] * count}}, {"rows": [{"price": 1}] * count}:
            assert server.ask("/score", {"context": context} | form)[0] == status


def test_names_are_limited(server):
    many = {str(number): [] for number in range(NAMES_MAX + 1)}
    for request in {"rows": [many]}, {"columns": many}, {"context": many, "rows": []}:
        assert server.ask("/score", request)[0] == 413


def test_a_large_context_limits_the_rows(server):
    context = without(SPELLED_OUT[0], "price") | {"tags": ["a"] * 10_000}
    for count, status in (100, 200), (ROWS_MAX, 413):
        request = {"context": context, "columns": {"price": [1] * count}}
        assert server.ask("/score", request)[0] == status


def test_a_body_is_limited_however_it_comes(server):
    largest = json.dumps(REQUEST).encode().ljust(BODY_BYTES_MAX)
    for body, status in (largest, 200), (largest + b" ", 413):
        assert server.ask("/score", body)[0] == status
        assert server.ask("/score", iter([body[:99], body[99:]]))[0] == status
        assert (
            server.ask("/score", gzip.compress(body, 1), {"content-encoding": "gzip"})[0] == status
        )
    # Neither refusal waits for the body's end.
    chunked = b"transfer-encoding: chunked\r\n\r\n%x\r\n%b " % (2 * len(largest), largest)
    for start in b"content-length: 99999999999\r\n\r\n", chunked:
        with server.raw(POST + start) as connection:
            assert reply_on(connection)[0] == 413


def test_a_body_must_be_packed_as_it_says(server):
    packed = gzip.compress(json.dumps(REQUEST).encode())
    for body, encoding, status in (
        (packed[:-4], "gzip", 400),
        (b"{}", "gzip", 400),
        (b"", "br", 415),
    ):
        assert server.ask("/score", body, {"content-encoding": encoding})[0] == status


def test_headers_are_limited(server):
    with server.raw(POST + b"long: " + b"x" * 70_000) as connection:
        status, text = reply_on(connection)
    assert status == 400 and "headers" in text


def test_other_routes_and_methods_are_refused(server):
    assert server.ask("/scores")[0] == 404
    assert server.ask("/score")[0] == 405


def test_metrics_count_requests_and_unknown_keys(server, predictor):
    def counts():
        return np.array(
            [
                server.metric("requests_total", route="score", status="200"),
                server.metric("requests_total", route="score", status="400"),
                server.metric("request_seconds_count", route="score"),
                server.metric("rows_total"),
                server.metric("keys_total", slot="item"),
                server.metric("unknown_keys_total", slot="item"),
                server.metric("unknown_keys_total", slot="user"),
            ]
        )

    before = counts()
    server.score()
    server.ask("/score", b"{")
    server.ask("/score", with_columns(item_id=[1, 2, 3, {"a": 1}]))
    server.score()
    assert (counts() - before).tolist() == [2, 2, 4, 8, 8, 2, 0]
    assert server.metric("model_steps") == predictor.steps
    assert server.metric("model_age_seconds") > 0
    shares = [server.metric("unknown_key_share", slot=ODD)]
    for city in "Atlantis", "Oslo":
        server.score({"rows": [SPELLED_OUT[0] | {ODD: city}] * 1000})
        shares.append(server.metric("unknown_key_share", slot=ODD))
    assert shares[0] < shares[2] < 0.99 * shares[1] < 1


NET = """
from slotrain import nn

def net(x):
    item = nn.fc(x.embed("embedding", 4, ["item"]).flatten(), 3).named("item_vector")
    both = nn.concat(item, x.embed("embedding", 4, ["user"]).flatten())
    return {label: nn.fc(both, 1) for label in x.labels}
"""


def test_several_outputs_and_named_tensors_over_both_protocols(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    slots = [*SLOTS, {"name": "buy", "kind": "label"}]
    (update,) = publish_days(tmp_path, 1, slots=slots, model={"name": f"{tmp_path}/net.py:net"})
    owed = Predictor(update).predict(SPELLED_OUT, fetch=["score_click", "score_buy", "item_vector"])
    items = {"item_id": COLUMNS["item_id"]}
    tensors = {"item_id": np.array(COLUMNS["item_id"]), "user": np.array([USERS[1]], np.uint64)}
    with Served(update) as served, client_of(served) as client:
        reply = served.score()
        assert reply["outputs"] == ["score_click", "score_buy"]
        found = dict(zip(reply["outputs"], np.transpose(reply["scores"]), strict=True))
        found |= served.score({"columns": items, "fetch": ["item_vector"]})["fetched"]
        answers = [found, served.score(REQUEST | {"fetch": list(owed)})["fetched"]]
        for binary in True, False:
            outputs = [triton.InferRequestedOutput(name, binary) for name in owed]
            result = client.infer("m", inputs_of(tensors), outputs=outputs)
            answers.append({name: result.as_numpy(name) for name in owed})
        result = client.infer("m", inputs_of(tensors))
        answers.append(found | {name: result.as_numpy(name) for name in reply["outputs"]})
        vector = {"name": "item_vector", "datatype": "FP32", "shape": [-1, 3]}
        assert client.get_model_metadata("m")["outputs"][2:] == [vector]
    for answer, name in itertools.product(answers, owed):
        np.testing.assert_allclose(answer[name], owed[name], atol=1e-6)
