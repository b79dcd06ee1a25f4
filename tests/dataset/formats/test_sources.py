"""Folders, globs and S3, the last against a real server on loopback."""

import gzip
import io

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer

from slotrain.dataset.sources import list_files
from slotrain.errors import InputError
from tests.support.parsing import read, spec_of

NAMES = [
    "day=1/b.txt",
    "day=1/a.txt",
    "day=1/_SUCCESS",
    "day=2/.a.crc",
    "day=2/a b.txt",
    "_tmp/c.txt",
]
LISTINGS = {
    "": ["day=1/a.txt", "day=1/b.txt", "day=2/a b.txt"],
    "/day=1/": ["day=1/a.txt", "day=1/b.txt"],
    "/*/a*": ["day=1/a.txt", "day=2/a b.txt"],
    "/day=*": ["day=1/a.txt", "day=1/b.txt", "day=2/a b.txt"],
    "/**/b.txt": ["day=1/b.txt"],
    "/day=1/_SUCCESS": ["day=1/_SUCCESS"],
}


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "AWS_ENDPOINT_URL_S3": "http://{}:{}".format(*server.get_host_and_port()),
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_REGION": "us-east-1",
            "NO_PROXY": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        client = boto3.client("s3")
        client.create_bucket(Bucket="clicks")
        yield lambda key, body: client.put_object(Bucket="clicks", Key=key, Body=body)
    server.stop()


def listed(root, pattern):
    return [file.path.removeprefix(f"{root}/") for file in list_files(f"{root}{pattern}")]


def test_local_listing(tmp_path):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert {pattern: listed(tmp_path, pattern) for pattern in LISTINGS} == LISTINGS


def test_s3_listing(s3):
    for name in NAMES:
        s3(f"logs/{name}", b"")
    assert {pattern: listed("s3://clicks/logs", pattern) for pattern in LISTINGS} == LISTINGS


def test_s3_files_read_like_local_ones(s3):
    text = "".join(f"1 {key}\n" for key in range(500)).encode()
    parquet = io.BytesIO()
    pq.write_table(pa.table({"key": range(500)}), parquet, row_group_size=200)
    for name, body, settings in [
        ("plain", text, {}),
        ("piped", text, {"pipe_command": "sed s/x/y/"}),
        ("packed.gz", gzip.compress(text), {}),
        ("table", b"key\n" + text.replace(b"\n1 ", b"\n")[2:], {"format": "csv"}),
        ("table.parquet", parquet.getvalue(), {"format": "parquet"}),
    ]:
        s3(name, body)
        found = read(spec_of("key:sparse", **settings), f"s3://clicks/{name}", chunk_bytes=700)
        assert found.column("key") == [[key] for key in range(500)]
    s3("bad", text + b"1 x\n")
    ((_, bad),) = read(spec_of("key:sparse"), "s3://clicks/bad", chunk_bytes=700).rejected
    assert str(bad).startswith("s3://clicks/bad, line 501")


@pytest.mark.parametrize("url", ["s3://clicks/absent", "s3://no-such-bucket/part"])
def test_missing_s3_object(s3, url):
    with pytest.raises(InputError, match=url):
        list_files(url)
