"""Model files in the store."""

import io
import stat
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import func, select

from longplay import InputError
from longplay.serving.store import blobs, registry
from longplay.serving.store.database import Database
from longplay.serving.store.tables import blob_parts_table

on_both_backends = pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)


def get_blob_sizes(database):
    """Returns each blob's number of parts and the size of its largest part, in ascending order."""
    max_part_size = func.max(func.length(blob_parts_table.c.content))
    query = select(func.count(), max_part_size).group_by(blob_parts_table.c.name)
    with database.begin_read() as connection:
        return sorted(connection.execute(query).all())


@on_both_backends
def test_model_is_stored_in_parts_and_orphaned_parts_are_deleted(serve, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(blobs, "BLOB_PART_BYTES", 100_000)
    worker = serve("popularity")
    database = worker.database
    ((part_count, max_part_size),) = get_blob_sizes(database)
    assert part_count > 2
    assert max_part_size == blobs.BLOB_PART_BYTES
    model = trained("popularity")
    assert worker.recommend_items("1", time=model.log.end_time) == model.recommend("1")["item"].to_list()

    # The rejected model's blob is deleted, and one that is being uploaded is kept.
    registry.deploy_model(database, tmp_path / "model", now=False)
    registry.roll_back_model(database)
    with blobs.stage_blob(database, io.BytesIO(b"in transit")):
        worker.run_tasks("prune_store")
        assert get_blob_sizes(database) == [(1, 10), (part_count, max_part_size)]

    monkeypatch.setattr(blobs, "STAGING_TIMEOUT_SECONDS", -1)
    with blobs.stage_blob(database, io.BytesIO(b"stalled upload")) as blob_name:
        worker.run_tasks("prune_store")
        assert get_blob_sizes(database) == [(part_count, max_part_size)]
        with pytest.raises(RuntimeError, match="was aborted"), database.begin_write() as connection:
            registry.register_canary(connection, blob_name, "popularity", "deployed")


def test_startup_model_is_loaded_only_if_changed_and_stored_only_if_intact(trained, db, tmp_path, monkeypatch):
    model_directory = tmp_path / "model"
    trained("popularity").save(model_directory)
    registry.register_startup_model(model_directory, db)
    with monkeypatch.context() as patch:
        patch.setattr(registry, "load", None)  # a call would raise
        registry.register_startup_model(model_directory, db)

    model_path = model_directory / "model.safetensors"
    model_path.write_bytes(model_path.read_bytes()[:-1])
    new_database_path = f"{db}.new"
    for database_path in (db, new_database_path):
        with pytest.raises(InputError, match="damaged"):
            registry.register_startup_model(model_directory, database_path)
    with closing(Database(db)) as database:
        assert len(get_blob_sizes(database)) == 1
    assert not Path(new_database_path).exists()


def test_temporary_copy_of_blob_is_private_and_unlinked(db, open_database, monkeypatch):
    database = open_database(db)
    with database.begin_write() as connection:
        blobs.write_online_weights(connection, 1, io.BytesIO(b"weights"))

    def inspect_file(path):
        return path.read_bytes(), path.stat()

    monkeypatch.setattr(blobs.model_file, "read_model_file", inspect_file)
    with database.begin_read() as connection:
        content, file_status = blobs.read_blob(connection, 1, "learned")
    assert content == b"weights"
    assert stat.S_IMODE(file_status.st_mode) == 0o600
    assert file_status.st_nlink == 0  # so a killed process cannot leave it behind
