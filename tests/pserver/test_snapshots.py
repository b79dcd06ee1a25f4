import json
import re
import shutil

import numpy as np
import pytest

from slotrain._storage import Folder
from slotrain.errors import InputError, SlotrainError
from slotrain.pserver import StoreConfig, TableConfig, faults
from slotrain.pserver.snapshots import files
from slotrain.pserver.snapshots.manifest import Manifest
from slotrain.pserver.snapshots.saved_tables import SavedTables
from slotrain.pserver.table.records import keys_of

LIFE = {"optimizer": {"name": "adam"}, "admit_after": 2, "sweep_every_steps": 5, "max_keys": 400}
KEYS = np.arange(3100)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(files, "SHARD_BYTES", 16_000)


@pytest.fixture
def trained(kit, open_parameters):
    parameters = open_parameters(kit.config(8, 1, settings=LIFE, workers=2))
    kit.train(parameters, range(7))
    return parameters


def all_rows(kit, store, config):
    rows = kit.rows(store, config, *[KEYS] * len(config.tables))
    assert rows.any()
    return rows.tobytes()


def test_three_servers_load_on_one_and_five_and_go_on(kit, open_parameters, tmp_path):
    config = kit.config(8, 1, settings=LIFE, workers=2, dense_size=11)
    first = open_parameters(config, 3)
    kit.train(first, range(7))
    first.save(tmp_path / "cut")
    rows = all_rows(kit, first.connect(), config)
    assert len(kit.files(tmp_path / "cut")) >= 9
    assert all_rows(kit, SavedTables(tmp_path / "cut"), config) == rows
    kit.train(first, range(7, 16))
    first.save(tmp_path / "end")
    for servers in (0, 1, 5):
        second = open_parameters(config, servers)
        second.load(tmp_path / "cut")
        second.start_at(1, 7)
        assert all_rows(kit, second.connect(), config) == rows
        kit.train(second, range(7, 16), generation=1)
        second.save(tmp_path / str(servers))
        assert kit.files(tmp_path / str(servers)) == kit.files(tmp_path / "end")


def test_base_and_deltas_equal_a_full_snapshot(kit, open_parameters, tmp_path):
    config = kit.config(8, 1, settings=LIFE)
    parameters, old, new = open_parameters(config), tmp_path / "old", tmp_path / "new"
    parameters.save(old / "0")
    for day, steps in enumerate([range(2), range(2, 19), range(19, 20)], 1):
        kit.train(parameters, steps)
        parameters.save(old / str(day), parent=old / str(day - 1))
    parameters.save(tmp_path / "full")
    delta = kit.tensors(old / "3")
    assert 0 < len(delta["t0.keys"]) < 200 and len(delta["t0.removed"]) > 0
    old.rename(new)

    restored = open_parameters(config, 2)
    restored.load(new / "3")
    restored.save(tmp_path / "again")
    assert kit.files(tmp_path / "again") == kit.files(tmp_path / "full")
    assert all_rows(kit, SavedTables(new / "3"), config) == all_rows(
        kit, restored.connect(), config
    )

    with pytest.raises(InputError, match="which it builds on"):
        parameters.save(new / "1", parent=new / "3")
    parameters.save(new / "1")
    with pytest.raises(InputError, match=r"1/manifest\.json is not the snapshot that the delta"):
        restored.load(new / "3")


def flip(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("pattern", ["manifest.json", "weights-00001-*", "state-00002-*"])
@pytest.mark.parametrize("damage", [flip, lambda content: content[:-9], lambda _: b"", None])
def test_damage_is_refused_by_name(kit, open_parameters, trained, tmp_path, pattern, damage):
    trained.save(tmp_path)
    [file] = tmp_path.glob(pattern)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    for parameters in (trained, open_parameters(trained.config)):
        before = parameters.stats()
        with pytest.raises(InputError, match=re.escape(str(file))):
            parameters.load(tmp_path)
        assert parameters.stats() == before
    if "state" in pattern:
        all_rows(kit, SavedTables(tmp_path), trained.config)
    else:
        with pytest.raises(InputError, match=re.escape(str(file))):
            SavedTables(tmp_path)


def test_a_manifest_that_lies_or_is_newer_is_refused(trained, tmp_path):
    trained.save(tmp_path)
    manifest = Manifest.read(Folder(tmp_path))
    manifest.tables[0] = manifest.tables[0].model_copy(update={"width": 4000})
    manifest.write(Folder(tmp_path))
    with pytest.raises(InputError, match=r"tensor 0\.weights does not fit"):
        SavedTables(tmp_path)
    file = tmp_path / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 5}))
    with pytest.raises(InputError, match="has format version 5"):
        trained.load(tmp_path)


def test_tables_are_matched_by_name(kit, open_parameters, trained, tmp_path):
    trained.save(tmp_path)
    tables = [TableConfig(name="added", width=2), TableConfig(name="t1", width=1)]
    other = open_parameters(StoreConfig(tables=tables))
    assert other.load(tmp_path) == ({"t1": trained.stats()["t1"].keys}, ["added"], ["t0"], ["t1"])
    rows = kit.rows(other.connect(), other.config, [], KEYS)
    assert (rows == kit.rows(trained.connect(), trained.config, [], KEYS)).all()
    with pytest.raises(InputError, match=r"table t0 has width 8 in .*, but 4 here"):
        open_parameters(kit.config(4)).load(tmp_path)


def test_a_failed_save_leaves_the_last_one_whole(kit, trained, tmp_path, monkeypatch):
    trained.save(tmp_path / "out")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    rows = all_rows(kit, trained.connect(), trained.config)
    kit.train(trained, range(7, 9))
    (tmp_path / "out" / "manifest.json.partial").mkdir()
    with pytest.raises(SlotrainError, match=r"cannot write .*manifest\.json"):
        trained.save(tmp_path / "out")
    assert all_rows(kit, SavedTables(tmp_path / "out"), trained.config) == rows

    shutil.rmtree(tmp_path / "out" / "manifest.json.partial")
    trained.save(tmp_path / "out")
    trained.save(tmp_path / "clean")
    assert kit.files(tmp_path / "out") == kit.files(tmp_path / "clean") | {"notes.txt": b"mine"}


def test_saved_tables_find_keys_however_they_are_spread(kit, open_parameters, tmp_path):
    hashes = [*range(500), *range(2**64 - 500, 2**64), *(1 << n for n in range(10, 64))]
    keys = keys_of(np.array(hashes, np.uint64))
    config = kit.config(2, 5)
    parameters = open_parameters(config)
    parameters.connect().exchange(kit.push(config, 0, keys[::2], [], seed=0), None).wait()
    parameters.save(tmp_path)
    pull, saved = kit.pull(config, keys, keys), SavedTables(tmp_path)
    assert saved.exchange(None, pull).wait().missing == 1.5 * len(keys)
    assert (pull.rows == kit.rows(parameters.connect(), config, keys, keys)).all()
    with pytest.raises(faults.BadRequestError, match="cannot be trained"):
        saved.exchange(kit.push(config, 0, [], []), None)


def test_snapshots_on_s3(kit, open_parameters, trained, s3, tmp_path):
    url = s3.bucket("tables")
    trained.save(url("base"))
    kit.train(trained, range(7, 9))
    trained.save(url("delta"), parent=url("base"))
    assert b"hush" not in Folder(url("delta")).read("manifest.json").tobytes()
    restored, config = open_parameters(trained.config), trained.config
    restored.load(url("delta"))
    for store in (restored.connect(), SavedTables(url("delta"))):
        assert all_rows(kit, store, config) == all_rows(kit, trained.connect(), config)
    with pytest.raises(InputError, match=r"cannot read s3://tables/none/manifest\.json"):
        restored.load(url("none"))
    with pytest.raises(InputError, match="same file system"):
        trained.save(tmp_path, parent=url("base"))
