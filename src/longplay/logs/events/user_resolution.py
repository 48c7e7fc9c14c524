"""Assigns a user to each row, falling back on the device or visit where the user id is missing."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from longplay.logs.ids import CategoricalColumn, Vocabulary, build_index_map
from longplay.logs.io.table import SourceTable

ANONYMOUS_USER_ID = "anonymous"
_GUEST_IDS = ["-1", "-", "guest", "Guest", "GUEST", "anonymous", "Anonymous", "ANONYMOUS", "unknown", "Unknown"]


def read_identified_users(
    table: SourceTable, column: str, known_ids: Vocabulary | None, *, has_fallback_column: bool
) -> CategoricalColumn:
    """Reads `column` of `table` as user ids, with index 0 for a placeholder such as `guest`.

    Args:
        table: The event rows.
        column: The name of the id column.
        known_ids: Ids that are valid even if they look like placeholders.
        has_fallback_column: Whether a device or visit column can replace a missing user. If so, the id `0` is a
            placeholder when it has far more rows than any other id.
    """
    users = table.read_categorical(column).mask_missing_ids(known_ids)
    names = users.vocabulary.names
    placeholder_ids = list(_GUEST_IDS)
    if has_fallback_column and _is_zero_id_dominant(users):
        placeholder_ids.append("0")
    placeholders = names.filter(names.is_in(placeholder_ids))
    if known_ids:
        placeholders = placeholders.filter(known_ids.encode_exact(placeholders) == 0)
    if len(placeholders) == len(names):
        return users
    return users.mask_ids(placeholders)


def _is_zero_id_dominant(users: CategoricalColumn) -> bool:
    zero_id_index = users.vocabulary.encode_exact("0")[0]
    if not zero_id_index:
        return False
    row_counts = np.bincount(users.indices, minlength=users.vocabulary.size)
    max_other_count = np.delete(row_counts, [0, zero_id_index]).max(initial=0)
    return bool(row_counts[zero_id_index] >= max(20, 5 * max_other_count))


def _propagate_logins(user: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Returns `user` with each 0 replaced by the user of the row's `group`, if exactly one user logged in there."""
    is_identified = (user > 0) & (group > 0)
    group_count = group.max() + 1
    min_users = np.full(group_count, user.max() + 1, np.int32)
    max_users = np.zeros(group_count, np.int32)
    np.minimum.at(min_users, group[is_identified], user[is_identified])
    np.maximum.at(max_users, group[is_identified], user[is_identified])
    unique_users = max_users * (min_users == max_users)
    return np.where(user > 0, user, unique_users[group])


def _list_login_groups(fallback_columns: Mapping[str, CategoricalColumn]) -> list[np.ndarray]:
    """Returns the groupings of rows within which a login identifies anonymous rows, most specific first."""
    if len(fallback_columns) == 1:
        return [column.indices for column in fallback_columns.values()]
    device = fallback_columns["device"].indices
    visit = fallback_columns["visit"].indices
    # Some trackers' visit ids are unique only within a device.
    _, pair_indices = np.unique(device.astype(np.int64) << 32 | visit, return_inverse=True)
    return [(pair_indices + 1) * (visit > 0), device]


def resolve_row_users(
    table: SourceTable, roles: Mapping[str, str], known_ids: Vocabulary, *, keep_placeholders: bool
) -> tuple[CategoricalColumn, str | None]:
    """Determines the user of each row of `table`.

    Args:
        table: The event rows.
        roles: The column name of each role.
        known_ids: Ids that are valid even if they look like missing values.
        keep_placeholders: Whether every non-empty user id is valid, as in a server's export.

    Returns:
        The user of each row, with index 0 for none, and a note if a device or visit replaced any missing user.
    """
    if "user" not in roles:
        if "visit" in roles:
            return table.read_categorical(roles["visit"]).mask_missing_ids(known_ids), None
        vocabulary = Vocabulary.from_columns(pl.Series([ANONYMOUS_USER_ID]))
        return CategoricalColumn(vocabulary, np.ones(table.row_count, np.int32)), None
    fallback_roles = [role for role in ("device", "visit") if role in roles]
    if keep_placeholders:
        users = table.read_categorical(roles["user"])
    else:
        users = read_identified_users(table, roles["user"], known_ids, has_fallback_column=bool(fallback_roles))
    if users.indices.all() or not fallback_roles:
        return users, None

    fallback_columns = {
        role: read_identified_users(table, roles[role], None, has_fallback_column=False) for role in fallback_roles
    }
    anonymous_count = np.count_nonzero(users.indices == 0)
    for group in _list_login_groups(fallback_columns):
        users = users._replace(indices=_propagate_logins(users.indices, group))
    resolved_count = anonymous_count - np.count_nonzero(users.indices == 0)
    fallback_name = " or ".join(fallback_roles)
    note = (
        f"{anonymous_count:,} rows name no user. {resolved_count:,} go to whoever logged in on that {fallback_name}. "
        f"For the rest, the {fallback_name} stands for the user."
    )
    return _assign_fallback_users(users, fallback_columns), note


def _assign_fallback_users(
    users: CategoricalColumn, fallback_columns: Mapping[str, CategoricalColumn]
) -> CategoricalColumn:
    """Returns `users` with a new user for each device or visit that has anonymous rows. Modifies `users.indices`."""
    user = users.indices
    name_batches = [users.vocabulary.names]
    for role, column in fallback_columns.items():
        needs_fallback = (user == 0) & (column.indices > 0)
        label_indices, label_offsets = np.unique(column.indices[needs_fallback], return_inverse=True)
        names = column.vocabulary.decode(label_indices)
        if role != "device" or users.vocabulary.encode_exact(names).any():
            names = f"{role}:" + names  # the prefix prevents collisions with user ids
        first_new_index = sum(map(len, name_batches)) + 1
        user[needs_fallback] = first_new_index + label_offsets
        name_batches.append(names.alias(""))
    vocabulary = Vocabulary.from_columns(*name_batches)
    index_map = build_index_map(vocabulary.encode_exact(pl.concat(name_batches)))
    return CategoricalColumn(vocabulary, index_map[user])
