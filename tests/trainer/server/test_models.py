"""Each kind of model, over both protocols."""

import itertools
import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from slotrain import Predictor, run_job
from tests.support.served import Served, client_of, inputs_of

LABELS = [{"name": name, "kind": "label"} for name in ("click", "buy")]
USER, ITEM = ({"name": name, "kind": "sparse"} for name in ("user", "item"))
SEEN = {"name": "seen", "kind": "sparse", "max_len": 3, "table": "item", "target": "item"}
ITEMS = [1, 2, 3, 10**6]


def trained(folder, model, slots):
    random, lines = np.random.default_rng(0), []
    for user, item, count in random.integers([9, 9, 4], size=(256, 3)).tolist():
        row = {"click": item % 2, "buy": item % 2 * user % 2, "user": user, "item": item}
        lists = random.integers(1, 9, (2, count)).tolist()
        lines.append(json.dumps(row | dict(zip(("seen", "dwell"), lists, strict=True))))
    (file := folder / "rows.jsonl").write_text("\n".join(lines))
    data = {"format": "jsonl", "train": str(file), "slots": slots}
    train = {"batch_size": 32, "workers": 1, "optimizer": {"lr": 0.05}}
    run_job({"output": str(folder / "run"), "data": data, "model": model, "train": train})
    return folder / "run"


def inferred(client, tensors, names, binary):
    outputs = [triton.InferRequestedOutput(name, binary) for name in names]
    arrays = {name: np.array(values) for name, values in tensors.items()}
    result = client.infer("m", inputs_of(arrays, binary), outputs=outputs)
    return {name: result.as_numpy(name) for name in names}


def assert_alike(answers, owed):
    for answer in answers:
        assert list(answer) == list(owed)
        for name, values in owed.items():
            np.testing.assert_allclose(answer[name], values, atol=1e-6)


def test_a_shrunk_two_tower_gives_each_towers_vectors(tmp_path, command):
    run = trained(tmp_path, {"name": "two_tower", "vector_dim": 4}, [LABELS[0], USER, ITEM])
    command("shrink", run, "-o", small := tmp_path / "small", "--dtype", "int8")
    predictor, rows = Predictor(small), [{"user": 5, "item": item} for item in ITEMS]
    with Served(small) as served, client_of(served) as client:
        for names, context, columns in [
            (["item_vector"], {}, {"item": ITEMS}),
            (["user_vector"], {}, {"user": [5] * 4}),
            (["user_vector", "score", "item_vector"], {"user": 5}, {"item": ITEMS}),
        ]:
            answers = [served.score({"context": context, "columns": columns, "fetch": names})]
            answers = [answers[0]["fetched"]]
            tensors = columns | {name: [value] for name, value in context.items()}
            answers += [inferred(client, tensors, names, binary) for binary in (True, False)]
            assert_alike(answers, predictor.predict(rows, fetch=names))
        alone = served.score({"context": {"user": 5}, "rows": [{}], "fetch": ["user_vector"]})
        assert_alike([alone["fetched"]], predictor.predict(rows[0], fetch=["user_vector"]))
        shapes = {own["name"]: own["shape"] for own in client.get_model_metadata("m")["outputs"]}
        assert shapes == {"score": [-1], "user_vector": [-1, 4], "item_vector": [-1, 4]}
        # Metrics count the slots that were read, and no others.
        assert served.metric("keys_total", slot="item") == 2 * 3 * len(ITEMS)


def test_esmm_gives_its_three_scores(tmp_path):
    run = trained(tmp_path, {"name": "esmm", "hidden": [8]}, [*LABELS, USER, ITEM])
    predictor = Predictor(run)
    scores = predictor.predict([{"user": 5, "item": item} for item in ITEMS])
    owed = dict(zip(predictor.outputs, scores.T, strict=True))
    assert len(owed) == 3
    request = {"context": {"user": 5}, "columns": {"item": ITEMS}}
    with Served(run) as served, client_of(served) as client:
        reply = served.score(request)
        answers = [dict(zip(reply["outputs"], np.transpose(reply["scores"]), strict=True))]
        answers.append(served.score(request | {"fetch": list(owed)})["fetched"])
        tensors = {"user": [5], "item": ITEMS}
        answers += [inferred(client, tensors, owed, binary) for binary in (True, False)]
        assert [own["name"] for own in client.get_model_metadata("m")["outputs"]] == list(owed)
    assert_alike(answers, owed)


NET = """
from slotrain import nn

def net(x):
    vector = x.embed("embedding", 4).flatten().named("vector")
    return nn.fc(vector, x.outputs)
"""


def test_any_outputs_that_the_metadata_lists_go_together(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    slots = [{"name": "user", "kind": "label", "classes": 9}, ITEM]
    run = trained(tmp_path, {"name": f"{tmp_path}/net.py:net"}, slots)
    found = Predictor(run).predict([{"item": item} for item in ITEMS], fetch=["score", "vector"])
    owed = {f"score_{n}": found["score"][:, n] for n in range(9)} | {"vector": found["vector"]}
    with Served(run) as served, client_of(served) as client:
        assert [own["name"] for own in client.get_model_metadata("m")["outputs"]] == list(owed)
        for names in list(owed), list(owed)[:-1], ["score_3"], ["vector", "score_8", "score_0"]:
            answers = [inferred(client, {"item": ITEMS}, names, binary) for binary in (True, False)]
            assert_alike(answers, {name: owed[name] for name in names})


def test_bst_takes_floats_beside_a_history(tmp_path):
    slots = [LABELS[0], ITEM, SEEN | {"floats": ["dwell"]}]
    predictor = Predictor(run := trained(tmp_path, {"name": "bst", "hidden": [8]}, slots))
    histories = [
        {"seen": [4, 5, 6, 7], "dwell": [1, 20, 3, 4]},
        {"seen": [4], "dwell": [0.5]},
        {"seen": [4], "dwell": [7]},
        {"seen": [], "dwell": []},
    ]
    with Served(run) as served, client_of(served) as client:

        def check(request, tensors, rows):
            answers = [{"score": served.score(request)["scores"]}]
            answers += [inferred(client, tensors, ["score"], binary) for binary in (True, False)]
            assert_alike(answers, {"score": predictor.predict(rows)})

        for history in histories:
            request = {"context": history, "columns": {"item": ITEMS}}
            tensors = {"item": ITEMS} | {name: [own] for name, own in history.items()}
            check(request, tensors, [history | {"item": item} for item in ITEMS])
        columns = {name: [history[name] for history in histories] for name in histories[0]}
        tensors = {name: list(itertools.chain(*lists)) for name, lists in columns.items()}
        tensors |= {f"{name}:lengths": list(map(len, own)) for name, own in columns.items()}
        rows = [history | {"item": item} for history, item in zip(histories, ITEMS, strict=True)]
        check({"columns": columns | {"item": ITEMS}}, tensors | {"item": ITEMS}, rows)

        columns["dwell"][2] = [7, 8]
        status, reply = served.ask("/score", {"columns": columns | {"item": ITEMS}})
        assert status == 400 and "row 2" in reply["error"] and "dwell" in reply["error"], reply
        with pytest.raises(InferenceServerException, match=r"the context.*dwell"):
            inferred(client, {"item": ITEMS, "seen": [[4, 5]], "dwell": [1.0]}, ["score"], True)
        inputs = client.get_model_metadata("m")["inputs"]
        assert {own["name"]: own["datatype"] for own in inputs} == {
            "item": "BYTES",
            "seen": "BYTES",
            "dwell": "FP32",
        }
        # A slot that only carries the floats looks no key up.
        assert "[dwell]" not in served.ask("/metrics")[1]
