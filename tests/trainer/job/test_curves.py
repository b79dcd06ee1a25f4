import json


def test_a_few_last_rows_join_the_point_before_them(train, tmp_path):
    train("train.epochs=2", "eval.every_steps=23", "train.max_steps=70")
    curves = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").open()]
    points = [point for point in curves if point["split"] == "train"]
    # An epoch has 47 steps, so its last one, and the run's, come straight after an evaluation.
    assert {47, 70} <= {point["step"] for point in points}
    assert min(point["rows"] for point in points) > 128
    assert sum(point["rows"] for point in points) == 6000 + 23 * 128
    assert [point["step"] for point in curves if point["split"] == "valid"] == [23, 46, 47, 69, 70]
