"""Reads another system's recommendations, for evaluation."""

from typing import Any, NamedTuple

import numpy as np

from longplay.arrays import get_positions_in_group, mark_group_starts
from longplay.errors import InputError
from longplay.logs.features.encoders import read_numeric_column
from longplay.logs.ids import CategoricalColumn
from longplay.logs.io.sources import load_source_table
from longplay.logs.io.table import ReadOptions, SourceTable, format_name_list
from longplay.logs.parsing.list_columns import explode_to_events
from longplay.logs.schema.roles import find_standard_column, get_id_column_names


class ExternalRankings(NamedTuple):
    """The user and the item of each row of a recommendations file."""

    users: CategoricalColumn
    items: CategoricalColumn
    row_indices: np.ndarray  # sorts the rows by user, then by rank

    def build_top_k_lists(
        self, user_index_map: np.ndarray, item_index_map: np.ndarray, user_count: int, k: int
    ) -> np.ndarray:
        """Builds each user's list of items.

        Args:
            user_index_map: The output row for each index of `users.vocabulary`, or -1 to omit that user.
            item_index_map: The output item index for each index of `items.vocabulary`.
            user_count: The number of output rows.
            k: The length of each list.

        Returns:
            Item indices of shape [user_count, k], with 0 in an unused position and for a repeated item.
        """
        sorted_users = self.users.indices[self.row_indices]
        user_indices = user_index_map[sorted_users]
        item_indices = item_index_map[self.items.indices[self.row_indices]]
        positions = get_positions_in_group(mark_group_starts(sorted_users))

        lists = np.zeros((user_count, k), np.int32)
        mask = (user_indices >= 0) & (positions < k)
        lists[user_indices[mask], positions[mask]] = item_indices[mask]
        # An item counts once. Later items do not move up into the position of its repeat.
        for position in range(1, k):
            is_repeat = (lists[:, :position] == lists[:, position, None]).any(axis=1)
            lists[is_repeat, position] = 0
        return lists


def read_rankings(source: Any, roles: dict[str, str]) -> ExternalRankings:
    """Reads recommendations, ordered by rank, else by descending score, else by row.

    Args:
        source: A path or a frame, as for `load_source_table`.
        roles: A log's column name for each role. `source` may use these names or the standard ones.
    """
    options = ReadOptions(get_id_column_names("item", roles["item"]) | {"recommendations"})
    table = load_source_table(source, "recommendations", options)
    user_column = _find_id_column(table, "user", roles)
    item_column = _find_id_column(table, "item", roles) or table.find_column("recommendations")
    if not (user_column and item_column and table.row_count):
        raise InputError(
            f"{table.name} needs rows with a user and an item, and may have a rank or a score. "
            f"It has {table.row_count:,} rows, and the columns {format_name_list(table.column_names)}."
        )
    table = explode_to_events(table, {"item": item_column})
    users = table.read_categorical(user_column)
    items = table.read_categorical(item_column)

    sort_keys = _read_sort_keys(table)
    row_indices = np.argsort(users.indices, kind="stable")
    is_in_order = (np.diff(sort_keys[row_indices]) >= 0) | mark_group_starts(users.indices[row_indices])[1:]
    if not is_in_order.all():  # most files are already in rank order, and skip this slower sort
        row_indices = np.lexsort((sort_keys, users.indices))
    return ExternalRankings(users, items, row_indices)


def _find_id_column(table: SourceTable, role: str, roles: dict[str, str]) -> str | None:
    column = table.find_column(roles[role]) if role in roles else None
    return column or find_standard_column(table, role)


def _read_sort_keys(table: SourceTable) -> np.ndarray:
    rank_column = table.find_column("rank") or table.find_column("position")
    score_column = table.find_column("score") or table.find_column("prediction")
    if rank_column:
        return read_numeric_column(table, rank_column)
    if score_column:
        return -read_numeric_column(table, score_column)
    return np.zeros(table.row_count)
