import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes, or a dict of columns as Parquet, and gives the file's path."""

    def write(content, name="part-0.txt", **options):
        if isinstance(content, dict):
            pq.write_table(pa.table(content), tmp_path / name, **options)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write
