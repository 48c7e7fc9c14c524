"""Assigns a column to each role: from the caller's choices, then presets, standard names and inference."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from longplay.errors import InputError
from longplay.logs.events.user_resolution import read_identified_users
from longplay.logs.ids import is_scalar_column
from longplay.logs.io.table import SourceTable, format_name_list
from longplay.logs.parsing.list_columns import is_list_column
from longplay.logs.parsing.timestamps import is_time_of_day
from longplay.logs.schema.column_names import (
    COLUMN_ROLES,
    MULTI_COLUMN_ROLES,
    STANDARD_NAMES_BY_ROLE,
    STRUCTURAL_ROLES,
    get_event_kind,
    get_name_keys,
    get_standard_names,
    list_inferred_names,
    normalize_name,
    split_name_words,
)
from longplay.logs.schema.disambiguation import build_ambiguity_error, disambiguate_columns
from longplay.logs.schema.presets import find_column_preset
from longplay.logs.schema.role_inference import (
    find_only_foreign_key,
    infer_role_column,
    is_entity_attribute,
    is_numeric_column,
    mark_non_missing,
    parse_calendar_times,
)

# For these roles, several matching columns are not an ambiguity, and the first is used.
_FIRST_MATCH_ROLES = ("device", "order", "bot", "date", "title", "description", "item_list")
# For these roles, an all-null column is used if no other column matches.
_NULL_COLUMN_ROLES = ("user", "item", "time", "reward", "tags")
# An item column is replaced if it has an item in less than this fraction of the rows in which another column has one.
_MIN_ITEM_COVERAGE = 0.8
# By role or column name. A standard name is not sufficient for these: `impressions` may be a count, and `label` a word.
_VALUE_CHECKS: dict[str, Callable[[pl.Series], bool]] = {
    **dict.fromkeys(("shown", "item_list"), is_list_column),
    **dict.fromkeys(("position", "rating", "share", "watched", "duration", "quantity", "label"), is_numeric_column),
}


def parse_column_roles(columns: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, tuple[str, ...]]]:
    """Validates the caller's `columns`, which maps each role to a column name, a column number or a list of them.

    Returns:
        The column of each single-column role ("" disables the role), and the columns of each multi-column role.
    """
    single_columns = {}
    multi_columns = {}
    for role, value in columns.items():
        if role not in COLUMN_ROLES:
            raise InputError(f"Unknown column role {role!r}. Use one of: {', '.join(COLUMN_ROLES)}.")
        if isinstance(value, list | tuple):
            names = tuple(map(str, value))
        elif value is None:
            names = ("",)
        else:
            names = (str(value),)

        if role in MULTI_COLUMN_ROLES:
            multi_columns[role] = tuple(name for name in names if name)
        elif len(names) == 1:
            single_columns[role] = names[0]
        else:
            raise InputError(f"The role {role} takes one column, not {format_name_list(names)}. Name one.")
    return single_columns, multi_columns


def get_id_column_names(role: str, custom_name: str | None) -> frozenset[str]:
    """Returns the normalized standard names of `role`, plus `custom_name` unless that is a column number."""
    names = get_standard_names(role)
    if custom_name and not custom_name.isdecimal():
        names |= {normalize_name(custom_name)}
    return names


def find_standard_column(table: SourceTable, role: str, used_columns: Sequence[str] = ()) -> str | None:
    """Returns the column of `table` outside `used_columns` that has a standard name for `role`, or None.

    A column with values takes priority over an all-null one, even if its name is from a lower tier.
    """
    null_column = None
    for names in _iterate_standard_columns(table, role, used_columns):
        non_null_names = [name for name in names if table.frame[name].null_count() < table.row_count]
        if len(non_null_names) > 1 and role not in _FIRST_MATCH_ROLES:
            return disambiguate_columns(table.take_sample(), role, non_null_names)
        if non_null_names:
            return non_null_names[0]
        if names and null_column is None:
            null_column = names[0]
    return null_column if role in _NULL_COLUMN_ROLES else None


def _iterate_standard_columns(table: SourceTable, role: str, used_columns: Sequence[str]) -> Iterator[list[str]]:
    """Yields groups of columns that match `role` equally well: for each tier, exact matches and then partial ones."""
    keys_by_name = {name: get_name_keys(name) for name in table.frame.columns if name not in used_columns}
    for tier in STANDARD_NAMES_BY_ROLE[role]:
        matches = [name for name, keys in keys_by_name.items() if keys & tier and _has_valid_values(table, role, name)]
        yield [name for name in matches if normalize_name(name) in tier]
        yield [name for name in matches if normalize_name(name) not in tier]


def _has_valid_values(table: SourceTable, role: str, name: str) -> bool:
    check_values = _VALUE_CHECKS.get(role) or _VALUE_CHECKS.get(normalize_name(name))
    if check_values is None:
        return table.frame.height > 0
    return check_values(table.frame[name])


def apply_preset(
    table: SourceTable, explicit_roles: Mapping[str, str], context: Sequence[str] | None
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Resolves the caller's column names in `table`, and adds those of the table's preset, if it has one.

    Args:
        table: The log.
        explicit_roles: The caller's column name or number for each role, or "" to disable the role.
        context: The caller's context columns, or None to use the preset's.

    Returns:
        The column of each role, and the context columns.
    """
    roles = {}
    for role, name in explicit_roles.items():
        if role != "tags":  # a column of the items file
            roles[role] = table.resolve_column(name, f"--column {role}") if name else ""
    resolved_context = [table.resolve_column(name, "--column context") for name in context or ()]
    context_columns = list(dict.fromkeys(resolved_context))

    preset = find_column_preset(table.column_names)
    if not preset:
        return roles, tuple(context_columns)
    used_columns = {*roles.values(), *context_columns}
    for role, name in preset.columns.items():
        column = table.require_column(name, role)
        if column not in used_columns:
            roles.setdefault(role, column)
    if context is None:
        for name in preset.context:
            context_column = table.find_column(name)
            if context_column and context_column not in used_columns:
                context_columns.append(context_column)
    return roles, tuple(context_columns)


@dataclass
class _RoleAssignment:
    """The state of `assign_column_roles`."""

    table: SourceTable
    explicit_roles: Mapping[str, str]  # from the caller or a preset; "" disables a role
    context_columns: Sequence[str]
    roles: dict[str, str]  # the column of each role that has one so far

    @property
    def used_columns(self) -> list[str]:
        return [*self.roles.values(), *self.context_columns]

    def is_undecided(self, role: str) -> bool:
        return role not in self.explicit_roles and role not in self.roles

    def assign_column(self, role: str, column: str | None) -> None:
        if column:
            self.roles[role] = column

    def assign_standard_column(self, role: str) -> None:
        if self.is_undecided(role):
            self.assign_column(role, find_standard_column(self.table, role, self.used_columns))


def assign_column_roles(
    table: SourceTable, explicit_roles: Mapping[str, str], context_columns: Sequence[str]
) -> dict[str, str]:
    """Returns the column of `table` for each of the `STRUCTURAL_ROLES` that has one.

    `explicit_roles` and `context_columns` are the results of `apply_preset`.
    """
    roles = {role: name for role, name in explicit_roles.items() if name}
    assignment = _RoleAssignment(table, explicit_roles, context_columns, roles)
    for role in ("user", "time", "visit", "request", "propensity", "shown", "bot"):
        assignment.assign_standard_column(role)
    _assign_id_roles(assignment)
    _assign_list_roles(assignment)
    _assign_time_roles(assignment)
    _assign_user_fallback_roles(assignment)

    required_roles = ("user", "time") if "item_list" in roles else ("user", "item", "time")
    validate_file_columns(table, [roles.get(role) for role in required_roles])
    return {role: roles[role] for role in STRUCTURAL_ROLES if role in roles}


def validate_file_columns(table: SourceTable, required_columns: Sequence[str | None]) -> None:
    """Raises an `InputError` if a file of `table` lacks one of `required_columns`. An entry of None is ignored."""
    for file_part in table.file_parts:
        header_keys = set(map(normalize_name, file_part.header))
        for name in required_columns:
            if name and normalize_name(name) not in header_keys:
                raise InputError(
                    f"{file_part.name} has no column {name!r}, which other files of {table.name} have. "
                    "Pass files of one schema, as in 'directory/events*.csv'."
                )


# Users and items


def _assign_id_roles(assignment: _RoleAssignment) -> None:
    table = assignment.table
    if assignment.is_undecided("item"):
        item_column = _find_item_column(table, assignment.used_columns, assignment.roles.get("shown"))
        assignment.assign_column("item", item_column)
    if assignment.is_undecided("user"):
        assignment.assign_column("user", infer_role_column(table, "user", assignment.used_columns))
    if "user" in assignment.roles and assignment.is_undecided("item"):
        assignment.assign_column("item", find_only_foreign_key(table, assignment.used_columns))
    _validate_id_roles(table, assignment.roles)


def _find_item_column(table: SourceTable, used_columns: Sequence[str], shown_column: str | None) -> str | None:
    """Returns the best item column by name, unless a worse match identifies the items of far more rows."""
    item_column = (
        find_standard_column(table, "item", used_columns)
        or shown_column
        or infer_role_column(table, "item", used_columns)
    )
    if not item_column or item_column == shown_column:
        return item_column

    alternatives = []
    for names in _iterate_standard_columns(table, "item", [item_column, *used_columns]):
        alternatives += [name for name in names if is_scalar_column(table.frame[name])]
    sample = table.take_sample().frame
    if alternatives and _may_count_order_lines(sample[item_column], sample[alternatives[0]]):
        raise build_ambiguity_error(table, "item", [alternatives[0], item_column])

    # In a log with event types, some rows correctly have no item, although they may have a page title.
    has_event_column = any(_iterate_standard_columns(table, "event", ()))
    if not has_event_column:
        inferred_names = list_inferred_names(sample.columns, "item")
        alternatives += [name for name in inferred_names if name not in used_columns and is_scalar_column(sample[name])]
    for alternative in alternatives:
        if _has_better_coverage(sample[alternative], sample[item_column]):
            return alternative
    return item_column


def _may_count_order_lines(column: pl.Series, alternative: pl.Series) -> bool:
    """Returns whether a `column` named like `item` may number or count an order's lines, and not identify items."""
    if normalize_name(column.name) not in ("item", "items", "products"):
        return False
    has_small_integers = column.dtype.is_integer() and column.is_between(0, 50).all()
    return has_small_integers and alternative.n_unique() > 2 * column.n_unique()


def _has_better_coverage(alternative: pl.Series, column: pl.Series) -> bool:
    """Returns whether `alternative` has an id wherever `column` does, in many more rows, and more distinct ids."""
    column_mask = mark_non_missing(column)
    alternative_mask = mark_non_missing(alternative)
    if not alternative_mask[column_mask].all() or column_mask.sum() >= _MIN_ITEM_COVERAGE * alternative_mask.sum():
        return False
    return alternative.filter(alternative_mask).n_unique() > column.filter(column_mask).n_unique()


def _validate_id_roles(table: SourceTable, roles: Mapping[str, str]) -> None:
    if "item" not in roles:
        if table.column_names[:1] == ["1"]:
            raise InputError(
                f"{table.name} has no header, and so no item column. Name its columns by number, from 1, "
                "as in --column item=2 --column user=1."
            )
        raise InputError(
            f"{table.name} has no item column. Its columns are {format_name_list(table.column_names)}. "
            "Name the column with --column item=NAME."
        )
    if roles.get("user") == roles["item"]:
        raise InputError(f"{table.name}: {roles['item']!r} cannot be both user and item. Name two columns.")


# Lists of items


def _assign_list_roles(assignment: _RoleAssignment) -> None:
    roles = assignment.roles
    if "shown" in roles and _has_impression_rows(assignment.table, roles):
        roles["item_list"] = roles.pop("shown")
    if "shown" not in roles:  # otherwise the lists give the positions, and a position column has only the click's
        assignment.assign_standard_column("position")
    if assignment.is_undecided("item_list"):
        roles.update(_find_item_list_roles(assignment.table, roles["item"], assignment.used_columns))


def _has_impression_rows(table: SourceTable, roles: Mapping[str, str]) -> bool:
    """Returns whether the lists of shown items are separate events, with an impression type and no item."""
    has_list = mark_non_missing(table.frame[roles["shown"]])
    if not has_list.any() or mark_non_missing(table.frame[roles["item"]])[has_list].any():
        return False
    event_column = roles.get("event") or find_standard_column(table, "event")
    if not event_column:
        return False
    list_event_types = table.read_labels(event_column).filter(has_list).drop_nulls().unique()
    return set(map(get_event_kind, list_event_types)) == {"impression"}


def _find_item_list_roles(table: SourceTable, item_column: str, used_columns: Sequence[str]) -> dict[str, str]:
    """Returns the roles item and item_list, if some rows have one item and others have a list in another column."""
    items = table.frame[item_column]
    has_list_name = normalize_name(item_column.rpartition(".")[2]) in get_standard_names("item_list")
    is_item_list = has_list_name and is_list_column(items)
    other_column = find_standard_column(table, "item" if is_item_list else "item_list", used_columns)
    if not other_column:
        return {}
    only_other_is_present = mark_non_missing(table.frame[other_column]) & ~mark_non_missing(items)
    if not only_other_is_present.any():
        return {}
    if is_item_list:
        return {"item": other_column, "item_list": item_column}
    return {"item_list": other_column}


# Timestamps


def _assign_time_roles(assignment: _RoleAssignment) -> None:
    table = assignment.table
    id_columns = [assignment.roles[role] for role in ("user", "item") if role in assignment.roles]
    time_column = assignment.roles.get("time")
    if time_column and is_time_of_day(table.frame[time_column]):
        assignment.assign_standard_column("date")
        if assignment.is_undecided("date"):
            assignment.assign_column("date", infer_role_column(table, "time", assignment.used_columns, id_columns))
        return
    if "time" in assignment.explicit_roles:
        return

    if time_column:
        time_column = _find_event_time_column(table, time_column, assignment.used_columns, id_columns)
    else:
        time_column = infer_role_column(table, "time", assignment.used_columns, id_columns)
    if not time_column:
        return
    time_of_day_column = _find_time_of_day_column(table, time_column)
    if time_of_day_column:
        assignment.roles.update(date=time_column, time=time_of_day_column)
    else:
        assignment.roles["time"] = time_column


def _find_event_time_column(
    table: SourceTable, time_column: str, used_columns: Sequence[str], id_columns: Sequence[str]
) -> str:
    """Returns `time_column` or, if it contains durations or is an attribute of the user or item, a better column."""
    time_names = get_standard_names("time")
    unused_columns = [name for name in table.frame.columns if name not in used_columns]
    alternatives = [name for name in unused_columns if get_name_keys(name) & time_names]
    if not alternatives:
        return time_column
    for name in (time_column, *alternatives):
        if parse_calendar_times(table, name) is not None and not is_entity_attribute(table, name, id_columns):
            return name
    return time_column


def _find_time_of_day_column(table: SourceTable, date_column: str) -> str | None:
    """Returns the column named like `Play Time` for a `date_column` named like `Play Date`, or None."""
    words = split_name_words(date_column)
    if words[-1:] != ["date"]:
        return None
    column = table.find_column(" ".join([*words[:-1], "time"]))
    return column if column and is_time_of_day(table.frame[column]) else None


# Rows without a user


def _assign_user_fallback_roles(assignment: _RoleAssignment) -> None:
    """Assigns a device or an order id, to identify the user in rows that have no user id."""
    table = assignment.table
    roles = assignment.roles
    order_column = find_standard_column(table, "order")
    if not order_column and not find_standard_column(table, "device", assignment.used_columns):
        return
    if "user" in roles:
        users = read_identified_users(table, roles["user"], None, has_fallback_column=True)
        if users.indices.all():
            return
    assignment.assign_standard_column("device")
    if not order_column or "device" in roles or not assignment.is_undecided("visit"):
        return
    # If only purchases have an order id, it does not identify the visits of the other rows.
    if mark_non_missing(table.frame[order_column]).mean() > 0.9:
        roles["visit"] = order_column
