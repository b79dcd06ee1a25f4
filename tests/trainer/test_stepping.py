import itertools
import threading

import numpy as np
import pytest

from slotrain import InputError, SlotrainError, Trainer, nn
from slotrain.dataset import DataLoader, EOFException, InMemoryDataset, QueueDataset, Slot
from slotrain.dataset.compat import create_py_reader_by_data, py_reader
from slotrain.trainer.serving.inference import Inference

CLICKS = [Slot("click", "label"), Slot("price", "dense"), Slot("ad", "sparse")]
ROWS = {"click": [1, 0, 1], "price": [0.5, 1.0, 2.0], "ad": [[1], [2, 3], []]}


def classifier(x):
    image, label = x["data_0"].named("image"), x["data_1"].named("label")
    for units in 50, 30, 20:
        image = nn.fc(image, units, "tanh", bias_init=1.0)
    logits = nn.fc(image, 10)
    nn.softmax(logits).named("chances")
    return nn.softmax_cross_entropy(logits, label)


@pytest.mark.parametrize("places", [["cpu"], ["cpu", "cpu"]])
@pytest.mark.parametrize("double_buffer", [False, True])
@pytest.mark.parametrize("from_shapes", [False, True])
@pytest.mark.parametrize("pushed", [False, True])
def test_a_classifier_fed_by_py_reader(places, double_buffer, from_shapes, pushed):
    random = np.random.default_rng(0)
    images = random.random((32 * len(places), 1000), np.float32)
    labels = random.integers(0, 10, (len(images), 1))
    # Each step has the same rows in another order, so that the loss has to fall.
    orders = [random.permutation(len(images)) for _ in range(10)]
    batches = [(images[rows], labels[rows]) for rows in np.reshape(orders, (-1, 32))]
    options = {"use_double_buffer": double_buffer, "places": places}
    if from_shapes:
        reader = py_reader(4, [[-1, 1000], [None, 1]], ["float32", "int64"], **options)
    else:
        feed_list = [Slot("data_0", "dense", 1000), Slot("data_1", "dense", dtype="int64")]
        reader = create_py_reader_by_data(4, feed_list, **options)
    trainer = Trainer(classifier, reader, "adam", places)
    assert (trainer.get_parameters()["fc_2.bias"] == 1).all()

    def push():
        for batch in batches:
            reader.queue.push(batch)
        reader.queue.close()

    if not pushed:
        reader.decorate_paddle_reader(lambda: (list(zip(*b, strict=True)) for b in batches))
    reader.start()
    if pushed:
        threading.Thread(target=push, daemon=True).start()
    losses = []
    for rows in orders:
        out = trainer.step(reader.read(), fetch=["image", "label", "chances"])
        assert np.array_equal(out["image"], images[rows])
        assert np.array_equal(out["label"], labels[rows])
        right = np.take_along_axis(out["chances"], labels[rows], axis=1)
        assert out["loss"] == pytest.approx(-np.log(right).mean(), 1e-5)
        losses.append(out["loss"])
    with pytest.raises(EOFException):
        reader.read()
    reader.reset()
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("places", [["cpu"], ["cpu", "cpu"]])
@pytest.mark.parametrize("iterable", [False, True])
def test_training_through_early_resets(iterable, places):
    loader = DataLoader.from_generator([Slot("x", "dense", 32)], 8, iterable)
    loader.set_batch_generator(lambda: (np.full((4, 32), i) for i in itertools.count()), places)
    sgd = {"name": "sgd", "lr": 0.001}
    trainer = Trainer(lambda x: nn.fc(x["x"].named("x"), 10).mean(), loader, sgd, places)
    before, fed = trainer.get_parameters(), 0
    for count in [10, 20] * 5:
        if not iterable:
            loader.start()
        for number, step in enumerate(loader if iterable else iter(loader.read, None)):
            x = trainer.step(step, "x")["x"]
            assert x[::4, 0].tolist() == [number * len(places) + i for i in range(len(places))]
            fed += x.mean()
            if number + 1 == count:
                break
        loader.reset()
    assert trainer.steps == 150
    after = trainer.get_parameters()
    np.testing.assert_allclose(before["fc_0.weight"] - after["fc_0.weight"], fed / 10_000, 1e-4)
    np.testing.assert_allclose(after["fc_0.bias"], -150 / 10_000, 1e-4)


@pytest.mark.parametrize("kind", [InMemoryDataset, QueueDataset])
@pytest.mark.parametrize("places", [["cpu"], ["cpu", "cpu"]])
def test_datasets(kind, places, tmp_path):
    ads = np.random.default_rng(0).integers(0, 20, 1001)
    (tmp_path / "part").write_text("".join(f"1 {ad % 2} 1 0.5 1 {ad}\n" for ad in ads))
    dataset = kind()
    dataset.init(batch_size=50, use_var=CLICKS)
    dataset.set_filelist([tmp_path / "part"])
    if kind is InMemoryDataset:
        dataset.load_into_memory()
    trainer = Trainer("deepfm", dataset, places=places, arguments={"hidden": [8]})
    untrained = trainer.infer_from_dataset(dataset)
    assert (untrained["auc"], untrained["unseen_key_share"], trainer.steps) == (0.5, 1, 0)
    first, second = trainer.train_from_dataset(dataset), trainer.train_from_dataset(dataset)
    assert first["rows"] == second["rows"] == 1001
    assert first["loss"] == pytest.approx(first["logloss"])
    assert first["auc"] < second["auc"] == 1
    trained = trainer.infer_from_dataset(dataset)
    assert (trained["auc"], trained["unseen_key_share"]) == (1, 0)
    assert trained == trainer.infer_from_dataset(dataset)
    even, odd = trainer.infer({"price": [0.5, 0.5], "ad": [4, 5]})["score"]
    assert even < 0.5 < odd

    trainer.save(tmp_path / "model")
    saved = Inference(str(tmp_path / "model"), [str(tmp_path / "part")], 0, None)
    assert saved.evaluate() == pytest.approx(trained)
    with pytest.raises(InputError, match="already holds files"):
        trainer.save(tmp_path)


def test_a_model_without_logits_is_measured_by_its_loss(tmp_path):
    (tmp_path / "part").write_text("1 0 1 1 1 7\n1 0 1 2 1 7\n1 0 1 6 1 7\n")
    dataset = QueueDataset()
    dataset.init(batch_size=2, use_var=CLICKS)
    dataset.set_filelist([tmp_path / "part"])
    trainer = Trainer(lambda x: nn.fc(x.dense, 1, weight_init=2.0).mean(), dataset)
    assert trainer.infer_from_dataset(dataset) == {"rows": 3, "loss": 6}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_places_change_nothing_even_where_one_has_no_rows(reduction):
    def model(x):
        features = nn.concat(x.embed("e", 4).flatten(), x.dense)
        out = nn.fc(nn.dropout(nn.fc(features, 9, "tanh"), 0.5), 1)
        return getattr((out - x["click"]) ** 2, reduction)()

    trainers = [Trainer(model, CLICKS, "sgd", ["cpu"] * count) for count in (1, 2, 4)]
    losses = [[trainer.step(ROWS)["loss"] for _ in range(5)] for trainer in trainers]
    np.testing.assert_allclose(losses[1:], losses[:1] * 2, 1e-5)


@pytest.mark.parametrize("places", [["cpu"], ["cpu", "cpu"]])
def test_a_step_that_is_not_finite_changes_nothing(places):
    options = {"places": places, "arguments": {"hidden": [4]}}
    spoilt, clean = Trainer("dnn", CLICKS, **options), Trainer("dnn", CLICKS, **options)
    spoilt.step(ROWS), clean.step(ROWS)
    with pytest.raises(SlotrainError, match=r"not finite at step 1\. .* was the input price"):
        spoilt.step(ROWS | {"price": [1, 1, np.inf]})
    assert [spoilt.step(ROWS) for _ in range(3)] == [clean.step(ROWS) for _ in range(3)]


def squashed_twice(x):
    return nn.softmax_cross_entropy(nn.fc(x.dense, 2, "softmax"), x["click"])


def test_a_continuous_label_may_come_from_a_sigmoid():
    slots = [Slot("click", "label", continuous=True), *CLICKS[1:]]
    trainer = Trainer(lambda x: nn.fc(x.dense, 1, "sigmoid", weight_init=0.0), slots)
    assert trainer.infer(ROWS)["score"].tolist() == [0.5] * 3


LOGGED = [CLICKS[0], Slot("price", "dense", transform="log1p")]
OTHER = DataLoader.from_generator([CLICKS[0], Slot("price", "dense", 2), CLICKS[2]])
OTHER.set_batch_generator(lambda: [([1], [[1, 2]], [[3]])])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda t: t.step(ROWS | {"click": [1, -1, 0]}), "click is -1; it must be from 0 to 1"),
        (lambda t: t.step({"price": [1], "ad": [1]}), "label slots are click, but .* none"),
        (lambda t: t.infer({"price": [1]}), "lacks slot ad"),
        (lambda t: t.infer(*OTHER), r"are price\[1\], but the batch has price\[2\]"),
        (lambda t: t.step({name: [] for name in ROWS}), "at least one row"),
        (lambda t: t.step([1, 2]), "a loader's step"),
        (lambda t: t.step(ROWS, fetch=["scor"]), "did you mean score"),
        (lambda t: t.set_parameters({"linear.bia": [0]}), "did you mean linear.bias"),
        (lambda t: t.set_parameters({"linear.bias": [0, 0]}), r"shape \[1\], not \[2\]"),
        (lambda t: t.save("unused", format="cvs"), "data.format: .* did you mean csv"),
        (lambda t: t.save("unused", slots=CLICKS[:2]), "the slots that the model was trained on"),
        (lambda _: Trainer("lr", CLICKS, {"beta": 0.5}), "optimizer.beta: .* did you mean beta"),
        (lambda _: Trainer("lr", CLICKS, "adagrad"), "optimizer.name: .*'adamw'"),
        (lambda _: Trainer("lr", CLICKS, places="gpu:999"), "CuPy|there is no gpu:999"),
        (lambda _: Trainer("lr", CLICKS, arguments={"size": 1}), "size"),
        (lambda _: Trainer("dcn_v2", CLICKS, arguments={"structure": "stackd"}), "'stacked'"),
        (lambda _: Trainer("dnn", CLICKS, arguments={"hiden": [1]}), "did you mean hidden"),
        (lambda _: Trainer("lr", LOGGED).step(ROWS), "slot price: .* bypass its log1p"),
        (lambda _: Trainer(lambda x: nn.fc(x.dense, 1, "sigmoid"), CLICKS), "not probabilities"),
        (lambda _: Trainer(squashed_twice, CLICKS), "not probabilities"),
    ],
)
def test_mistakes(action, message):
    trainer = Trainer("lr", CLICKS)
    with pytest.raises(InputError, match=message):
        action(trainer)
    assert trainer.steps == 0


def test_a_missing_dense_value_counts_as_zero():
    holed, filled = ROWS | {"price": [1, np.nan, 2]}, ROWS | {"price": [1, 0, 2]}
    one, other = Trainer("lr", CLICKS), Trainer("lr", CLICKS)
    assert [one.step(holed) for _ in range(3)] == [other.step(filled) for _ in range(3)]
    assert np.array_equal(one.infer(holed)["score"], other.infer(filled)["score"])


def test_a_slot_that_no_model_can_read_is_named(caplog):
    history = Slot("seen", "sparse", max_len=2, target="ad")
    Trainer("din", [*CLICKS, history, Slot("dwell", "sparse", dtype="float32")])
    assert "slot dwell is a list of floats" in caplog.text
