"""Finds the columns of a log from which its reward may be computed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from longplay.logs.io.table import SourceTable
from longplay.logs.schema.column_names import PROPENSITY_KIND_COLUMN
from longplay.logs.schema.role_inference import infer_role_column
from longplay.logs.schema.roles import find_standard_column


@dataclass(frozen=True)
class RewardColumnFinder:
    """Finds the column of a reward role on demand, so that an ambiguity in an unused role raises no error.

    Attributes:
        table: The log.
        explicit_roles: The column that the caller or a preset gave each role, or "" if the role is disabled.
        item_column: The column of item ids.
        used_columns: The columns that already have a role.
    """

    table: SourceTable
    explicit_roles: Mapping[str, str]
    item_column: str
    used_columns: Sequence[str]

    def find_column(self, role: str) -> str | None:
        """Returns the column for `role`: the explicit one, else one with a standard name, else an inferred one."""
        if role in self.explicit_roles:
            return self.explicit_roles[role] or None
        column = find_standard_column(self.table, role, self.used_columns)
        is_server_export = PROPENSITY_KIND_COLUMN in self.table.column_names
        if not column and role in ("event", "rating") and not is_server_export:
            return self.infer_column(role)
        return column

    def infer_column(self, role: str) -> str | None:
        """Returns an unused column whose name and values suggest `role`, and that is not an item attribute."""
        return infer_role_column(self.table, role, self.used_columns, [self.item_column])

    def has_explicit_column(self, *roles: str) -> bool:
        """Returns whether the caller or a preset named a column for any of `roles`."""
        return any(self.explicit_roles.get(role) for role in roles)


def list_event_types(table: SourceTable, event_column: str | None) -> list[str]:
    """Returns the sorted distinct values of `event_column` in `table`, or an empty list if it is None."""
    if not event_column:
        return []
    distinct_table = replace(table, frame=table.frame.select(pl.col(event_column).unique()))
    return distinct_table.read_labels(event_column).drop_nulls().sort().to_list()
