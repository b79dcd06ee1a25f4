"""`/v2`, as Triton's own client uses it."""

import json
import struct

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException

from slotrain.errors import InputError
from slotrain.trainer.server.tensors import columns_of
from tests.support.served import CONTEXT, ODD, client_of, inputs_of

TENSORS = {
    "user": np.array([CONTEXT["user"]], np.uint64),
    ODD: np.array([b"Oslo"], object),
    "price": np.array([[0.5], [0], [2], [1.5]], np.float32),
    "item_id": np.array([1, 2, 3, 10**6], np.int32),
    "tags": np.array([b"a", b"b", b"c", b"a", b"b", b"c"], object),
    "tags:lengths": np.array([2, 0, 1, 3]),
}
INFER = "/v2/models/clicks/infer"


def test_health_and_metadata(server, predictor):
    with client_of(server) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("clicks", str(predictor.steps))
        assert not client.is_model_ready("clicks", "1")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        metadata = client.get_model_metadata("clicks")
    assert metadata["versions"] == [str(predictor.steps)]
    assert {own["name"]: own["datatype"] for own in metadata["inputs"]} == {
        name: "FP32" if name == "price" else "BYTES" for name in predictor.inputs
    }
    assert metadata["outputs"] == [{"name": "score", "datatype": "FP64", "shape": [-1]}]


@pytest.mark.parametrize("binary", [True, False])
def test_inference_gives_the_predictors_scores(server, updates, expected, binary):
    owed = expected(updates[2])
    padded = np.array([["a", "b", ""], ["", "", ""], ["c", "", ""], ["a", "b", "c"]], object)
    others = {name: own for name, own in TENSORS.items() if not name.startswith("tags")}
    named = [triton.InferRequestedOutput("score", binary)]
    with client_of(server) as client:
        for tensors, how in [
            (TENSORS, {}),
            (TENSORS, {"outputs": named, "request_compression_algorithm": "deflate"}),
            (others | {"tags": padded}, {"model_version": str(owed["steps"])}),
        ]:
            result = client.infer("clicks", inputs_of(tensors, binary), request_id="r1", **how)
            assert result.as_numpy("score").tolist() == owed["scores"]
            reply = result.get_response()
            assert (reply["id"], reply["model_version"]) == ("r1", str(owed["steps"]))
        # With one row, nothing is context. A list in the context is one row too.
        first = {name: own[:1] for name, own in others.items()} | {"tags": padded[:1]}
        alone = client.infer("clicks", inputs_of(first, binary)).as_numpy("score")
        twice = first | {"item_id": np.array([1, 1])}
        both = client.infer("clicks", inputs_of(twice, binary)).as_numpy("score")
        assert [*alone, *both] == pytest.approx([result.as_numpy("score")[0]] * 3, abs=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": np.ones(3, np.float32)}, "item_id has 4 rows, but price has 3"),
        ({"item_id": np.array([1, 2, 2.5, 3])}, "row 2, slot item"),
        ({"item_id": np.array([1, 2**60, 2, 3], np.float64)}, "row 1, slot item"),
        ({"item_id": np.float32([1, 2, 2**24 + 1, 3])}, "item_id: row 2: FP32 rounds keys"),
        ({"tags": np.float16([1, 2, 3, 4, 2049, 6])}, "tags: row 3: FP16 rounds keys"),
        ({"user": np.float32([-(2**30)])}, "user: row 0: FP32 rounds keys"),
        ({"tags:lengths": np.array([2, 0, 1, 2])}, "add up to the 6 values of tags"),
        ({"tags:lengths": np.array([7, -1, 0, 0])}, "add up to the 6 values of tags"),
        ({"tags:lengths": np.ones(6)}, "whole numbers"),
        ({"tag:lengths": np.ones(4, int)}, "there is no input tag"),
        ({"price": np.ones(10_001)}, "10,000 rows at most"),
    ],
)
def test_the_client_is_told_of_bad_tensors(server, change, message):
    with client_of(server) as client, pytest.raises(InferenceServerException, match=message):
        client.infer("clicks", inputs_of(TENSORS | change))


def test_narrow_floats_may_hold_small_keys_and_any_number(server):
    others = {name: own for name, own in TENSORS.items() if name != "item_id"}
    others["price"] = np.float32([1, 2**30, 2, 3])
    with client_of(server) as client:
        exact, narrow = (
            client.infer("m", inputs_of(others | {"item": TENSORS["item_id"].astype(kind)}))
            for kind in (np.int64, np.float32)
        )
        assert exact.as_numpy("score").tolist() == narrow.as_numpy("score").tolist()
        with pytest.raises(InferenceServerException, match="item: row 0: FP32 rounds keys"):
            client.infer("m", inputs_of(others | {"item": np.float32([2**24] * 4)}))


def tensor(datatype="INT64", shape=(2,), **rest):
    return {"name": "x", "datatype": datatype, "shape": list(shape)} | rest


def in_bytes(size):
    return {"parameters": {"binary_data_size": size}}


@pytest.mark.parametrize(
    ("inputs", "binary", "message"),
    [
        ([], b"", "inputs is empty"),
        ([3], b"", "input 0 should be an object"),
        ([tensor(data=[1, 2])] * 2, b"", "two inputs named x"),
        ([tensor()], b"", "either data or"),
        ([tensor("INT63", data=[1, 2])], b"", "no datatype INT63"),
        ([tensor(shape=[-1], data=[1])], b"", "its shape should"),
        ([tensor(data=[1, 2, 3])], b"", "3 values, which do not fit"),
        ([tensor(data=[1, 2.5])], b"", "input x: row 1: 2.5 is no INT64"),
        ([tensor(data=[True, 2])], b"", "row 0: True is no INT64"),
        ([tensor("UINT8", (2, 2), data=[[1, 2], [256, 4]])], b"", "row 1: 256 is no UINT8"),
        ([tensor(shape=(2, 2), data=[[1], [2, 3, 4]])], b"", "row 0: [1] is no INT64"),
        ([tensor(**in_bytes(16))], bytes(15), "15 bytes are left"),
        ([tensor(**in_bytes(15))], bytes(15), "no whole number of INT64"),
        ([tensor(**in_bytes(16))], bytes(17), "belong to no input"),
        ([tensor("BYTES", **in_bytes(8))], bytes(4) + b"\xff" * 4, "cut off"),
    ],
)
def test_a_malformed_request_is_explained(server, inputs, binary, message):
    head = json.dumps({"inputs": inputs}).encode()
    status, reply = server.ask(INFER, head + binary, {"Inference-Header-Content-Length": len(head)})
    assert status == 400 and message in reply["error"], reply


@pytest.mark.parametrize("length", ["3", "-1", "two"])
def test_the_length_of_the_json_must_fit(server, length):
    status, reply = server.ask(INFER, b"{}", {"Inference-Header-Content-Length": length})
    assert status == 400 and "should be from 0" in reply["error"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.binary(max_size=300), min_size=1), st.integers(0, 3))
def test_binary_elements_come_back_unless_they_are_cut_off(elements, cut):
    content = b"".join(struct.pack("<I", len(one)) + one for one in elements)
    content = memoryview(content[: len(content) - cut])
    inputs = [tensor("BYTES", [len(elements)], **in_bytes(len(content)))]
    if cut:
        with pytest.raises(InputError, match="cut off"):
            columns_of(inputs, content, bool)
    else:
        assert columns_of(inputs, content, bool)["x"].to_pylist() == elements
