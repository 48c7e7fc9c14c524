"""Rebuilds a stored model's file without the users who were deleted."""

import io
from collections.abc import Collection

import numpy as np
from jaxtyping import Int
from sqlalchemy import Connection

from longplay.model.model import Model
from longplay.model.storage import model_file
from longplay.model.user_deletion import delete_users
from longplay.serving.store import blobs
from longplay.serving.store.events import mark_deleted_users


def _find_user_indices(model: Model, keys: Collection[str]) -> Int[np.ndarray, " users"]:
    return np.flatnonzero(mark_deleted_users(model.log.users, keys)) + 1


def build_erased_model_file(
    connection: Connection, version_number: int, deleted_keys: Collection[str], loaded_model: Model | None
) -> io.BytesIO | None:
    """Returns a stored model's file without some users, or None if the file has none of them or no longer exists.

    Args:
        connection: A connection to the store.
        version_number: The model's version.
        deleted_keys: The keys of the users to remove.
        loaded_model: That model, if it is in memory. It can predate an earlier erasure, so it only avoids a read.
    """
    if loaded_model and not len(_find_user_indices(loaded_model, deleted_keys)):
        return None
    model_fields = blobs.read_blob(connection, version_number, "model")
    if not model_fields:
        return None
    model = Model(**model_fields)
    user_indices = _find_user_indices(model, deleted_keys)
    if not len(user_indices):
        return None
    model_fields = delete_users(model, user_indices).get_stored_fields()
    del model  # before serialisation makes another copy
    return io.BytesIO(model_file.serialize_contents(model_fields))
