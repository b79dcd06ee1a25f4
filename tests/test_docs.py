"""The manual says what the product does."""

import csv
import random
import re
import runpy
import shutil
from pathlib import Path

import pytest
import trustme
from ruamel.yaml import YAML

from slotrain import Trainer, nn
from slotrain.dataset import QueueDataset, Slot
from slotrain.trainer.config.loading import load_job
from slotrain.trainer.preflight.synthetic import write_clicks
from tests.support.jobs import contents, read_json
from tests.support.manual import PAGES, ROOT, Block, Reader, blocks

#: The blocks that no test runs as they stand, by page and by words in them. Nor is `text` run.
NOT_RUN = {
    ("README.md", "make test"): "it would run this test",
    ("clusters.md", "ray job submit"): "it needs a standing cluster, as test_hosts.py builds",
    ("gpu.md", "train.device=gpu"): "it needs a GPU",
    ("gpu.md", 'places="gpu:0"'): "it needs a GPU",
    ("gpu.md", "make test-gpu"): "it needs a GPU",
}
#: They install the package, start Ray or run many commands.
LONG = ("README.md", "clusters.md", "comparing.md", "daily.md", "pserver.md", "serving.md")

JOB = """
output: run
data:
  format: csv
  train: clicks.csv
  slots:
    - {name: click, kind: label}
    - {name: price, kind: dense}
    - {name: user, kind: sparse}
    - {name: item, kind: sparse, table: ids}
model: {name: dnn, embedding_dim: 3, hidden: [8]}
"""
FEED_DESC = """
batch_size: 2
multi_slot_desc {
  slots { name: "label" type: "uint64" is_dense: true is_used: true shape: 1 }
  slots { name: "price" type: "float" is_dense: true is_used: true shape: 2 }
  slots { name: "ids" type: "uint64" is_used: true }
}
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_log(path, rows=600):
    """A CSV file with every column that some page names."""
    draw = random.Random(0)
    codes = ["user", "item", "seen", *(f"C{n}" for n in range(1, 27))]
    Path(path).parent.mkdir(exist_ok=True)
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["request", "click", "buy", "rating", "genres", "price", *codes])
        for n in range(rows):
            outcomes = draw.randrange(2), draw.randrange(2), draw.randint(1, 5)
            features = f"g{n % 3}|g{n % 5}", draw.random(), *(draw.randrange(9) for _ in codes)
            writer.writerow([f"r{n}", *outcomes, *features])


def lay_out_files(page):
    """What the page takes its reader to have."""
    if page in (
        "data.md",
        "features.md",
        "large-tables.md",
        "models.md",
        "pserver.md",
        "ranking.md",
    ):
        write_log("clicks.csv")
        write("job.yaml", JOB)
    if page == "README.md":
        left_out = shutil.ignore_patterns(".*", "runs", "__pycache__")
        shutil.copytree(ROOT, ".", symlinks=True, ignore=left_out, dirs_exist_ok=True)
        write_log("clicks.csv")
        write_log("new.csv", rows=3)
    elif page == "data.md":
        write_log("logs/monday.csv")
    elif page == "features.md":
        rows = (f"{n % 5 + 1},{n % 7},{n % 11},{889_999_700 + n}\n" for n in range(600))
        write("ratings.csv", "rating,user_id,item_id,timestamp\n" + "".join(rows))
        write("users.csv", "user_id,gender,age\n1,F,31\n2,M,58\n")
        write("items.csv", "item_id,genres\n3,Drama|War\n4,Comedy\n")
    elif page == "daily.md":
        rows = ("\t".join([str(n % 2), *[str(n % 4)] * 39]) for n in range(600))
        write("logs/day=1/part-0", "\n".join(rows))
        write("logs/day=1/_SUCCESS", "")
        write_log("clicks.csv")
    elif page == "feeding.md":
        write("clicks/part-0", "1 0 2 0.5 1.5 2 11 12\n" * 5)
        write("data_feed.prototxt", FEED_DESC)
    elif page == "python.md":
        write_clicks(Path("clicks"), rows=40_000, files=3, seed=0)
    elif page == "pserver.md":
        shutil.copytree(ROOT / "tests/pserver/golden/step1_mode0", "save")
        Path("docs").symlink_to(ROOT / "docs")
        authority = trustme.CA()
        issued = authority.issue_cert("tables.example.com")
        write("tls/ca.pem", authority.cert_pem.bytes().decode())
        write("tls/server.pem", issued.cert_chain_pems[0].bytes().decode())
        write("tls/server.key", issued.private_key_pem.bytes().decode())


def examples(page):
    listed = [words for name, words in NOT_RUN if name == page]
    return [
        block
        for block in blocks(page)
        if block.language != "text" and not any(words in block.text for words in listed)
    ]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.long] * (page in LONG))
        for page in PAGES
        if examples(page)
    ],
)
def test_a_page_works_from_top_to_bottom(page, tmp_path, tmp_path_factory, monkeypatch, request):
    if page == "comparing.md":  # The Ray that Tune would start is not kept on loopback.
        request.getfixturevalue("ray_cluster")
    monkeypatch.chdir(tmp_path)
    lay_out_files(page)
    reader = Reader(tmp_path_factory.mktemp("tools"))
    for block in examples(page):
        reader.follow(block)
    if page == "README.md":
        reader.follow(Block("sh", "make demo"))
        assert read_json("runs/local/summary.json")["valid"]["auc"] > 0.6
        assert Path("runs/demo/run/report.html").exists()
    elif page == "python.md":
        names = reader.names
        assert names["summary"]["valid"]["auc"] > 0.65
        assert names["trainer"].infer_from_dataset(names["valid"])["auc"] > 0.62
        assert contents("runs/third") == contents("runs/second")
    elif page == "comparing.md":
        results = reader.names["results"]
        assert len({result.metrics["auc"] for result in results}) == 4 and not results.errors
        best = read_json(f"{reader.names['best'].metrics['output']}/summary.json")
        assert best["valid"]["auc"] == max(result.metrics["auc"] for result in results)
    elif page == "models.md":
        rows = QueueDataset()
        rows.init(batch_size=100, use_var=load_job("job.yaml").data.slots, format="csv")
        rows.set_filelist("clicks.csv")
        assert Trainer(reader.names["net"], rows).train_from_dataset(rows)["rows"] == 600
        slots = [Slot("click", "label"), Slot("seen", "sparse", max_len=3)]
        rows.init(use_var=slots)
        assert Trainer(reader.names["transformer"], rows).train_from_dataset(rows)["rows"] == 600


def test_every_block_is_run_or_listed():
    for page in PAGES:
        assert PAGES[page].read_text().count("```") == 2 * len(blocks(page)), page
        assert {block.language for block in examples(page)} <= {"sh", "python", "yaml"}, page
    for page, words in NOT_RUN:
        assert sum(words in block.text for block in blocks(page)) == 1, (page, words)


def test_the_job_reference_is_current():
    for name, text in runpy.run_path(str(ROOT / "docs/job_reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "run docs/job_reference.py"


def test_every_function_of_nn_is_listed():
    page = PAGES["models.md"].read_text()
    functions = [name for name in nn.__all__ if name.islower()]
    assert [name for name in functions if not re.search(rf"`{name}[`(]", page)] == []


def test_every_link_leads_somewhere():
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, path)


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([^)#]+)", PAGES["README.md"].read_text())
    assert set(PAGES) - set(listed) == {"README.md"}


def test_the_kubernetes_manifest_holds_a_valid_job(tmp_path):
    config, ray_job = YAML(typ="safe").load_all(ROOT / "deploy/rayjob.yaml")
    (tmp_path / "job.yaml").write_text(config["data"]["job.yaml"])
    assert load_job(tmp_path / "job.yaml").cluster.servers == 2
    variables = YAML(typ="safe").load(ray_job["spec"]["runtimeEnvYAML"])["env_vars"]
    assert int(variables["RAY_JOB_STOP_WAIT_TIME_S"]) > 3
    version = ray_job["spec"]["rayClusterSpec"]["rayVersion"]
    assert f"\nray=={version}\n" in (ROOT / "constraints.txt").read_text()
