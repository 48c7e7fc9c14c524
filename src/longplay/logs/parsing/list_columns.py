"""Parses cells that contain lists, such as tags or the items shown together, and explodes them into rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from longplay.errors import InputError
from longplay.logs.ids import is_scalar_column
from longplay.logs.io.table import SourceTable
from longplay.logs.parsing.numbers import clean_text_column
from longplay.logs.schema.column_names import is_ignored_event_type, normalize_name

IS_CHOSEN_COLUMN = "\0is_chosen"  # added to an exploded table: whether the row's item was chosen, or only shown
REASON_IGNORED_TYPE = "event type that is misspelt or no response"  # a key of `SourceTable.dropped_counts`
MAX_ITEMS_PER_CELL = 10_000
_SAMPLE_ROWS = 1000
# The fields that identify an object in a list, in order of priority. In an item_list, `id` precedes `name`.
_DEFAULT_ID_FIELDS = ("item_id", "product_id", "sku", "name", "id", "itemId", "productId", "item")
_ITEM_LIST_ID_FIELDS = ("item_id", "itemId", "product_id", "productId", "sku", "id", "item", "name")
_LIST_LITERAL_PATTERN = r"^(\[.*\]|\{.*\})$"  # as in Python, JSON and PostgreSQL
_LIST_FORMAT_ADVICE = "Write it like a|b."


def is_list_column(column: pl.Series, separator_pattern: str = r"[|,; ]") -> bool:
    """Returns whether `column` contains lists, list literals, or strings that match `separator_pattern`."""
    if column.dtype != pl.String:
        return isinstance(column.dtype, pl.List | pl.Array)
    sample = column.drop_nulls().head(_SAMPLE_ROWS)
    is_grouped_integer = sample.str.contains(r"^\d{1,3}([, ]\d{3})*$")
    if is_grouped_integer.all() and sample.str.contains(r"^\d{1,2}[, ]").any():  # counts, such as 1,204
        return False
    return bool(sample.str.contains(f"{separator_pattern}|{_LIST_LITERAL_PATTERN}").any())


def parse_list_column(
    table: SourceTable, name: str, separators: str, id_fields: Sequence[str] = _DEFAULT_ID_FIELDS
) -> pl.Series:
    """Parses the column `name` of `table` as lists of strings.

    Args:
        table: The source table.
        name: A column of lists, list literals or delimited strings.
        separators: Candidate separator characters. The first that occurs in the column splits every cell, so
            `Food, drink|Home` has two entries if `|` is first.
        id_fields: Candidate field names for lists of objects. The first that occurs identifies every object.
    """
    column = table.frame[name]
    while isinstance(column.dtype, pl.List) and isinstance(column.dtype.inner, pl.List):
        column = column.list.eval(pl.element().explode())
    element_dtype = getattr(column.dtype, "inner", None)
    if isinstance(element_dtype, pl.Struct):
        id_field = next((field for field in id_fields if field in element_dtype.to_schema()), None)
        if id_field:
            column = column.list.eval(pl.element().struct.field(id_field))

    if isinstance(column.dtype, pl.List | pl.Array) and not column.dtype.inner.is_nested():
        lists = column.cast(pl.List(column.dtype.inner)).cast(pl.List(pl.String))
        if column.dtype.inner.is_float():
            lists = lists.list.eval(pl.element().str.strip_suffix(".0"))
        return lists
    if column.dtype.is_nested():
        table.validate_cells(name, column.is_not_null().to_numpy(), "is not a plain list", _LIST_FORMAT_ADVICE)

    text = clean_text_column(table.read_labels(name))
    if text.str.contains(r"^\[\s*\{").any():
        return _parse_object_list_literals(table, name, text, id_fields)
    if 2 * text.str.contains(_LIST_LITERAL_PATTERN).sum() > text.count():
        return _parse_list_literals(text, separators)
    present_separators = (separator for separator in separators if text.str.contains(separator, literal=True).any())
    return text.str.split(next(present_separators, "|"))


def _parse_object_list_literals(table: SourceTable, name: str, text: pl.Series, id_fields: Sequence[str]) -> pl.Series:
    """Extracts the ids from `text`, which contains lists of objects in JSON or Python syntax."""
    key_patterns = (rf"""["']{field}["']\s*:\s*""" for field in id_fields)
    key_pattern = next((pattern for pattern in key_patterns if text.str.contains(pattern).any()), None)
    if key_pattern is None:
        problem = f"contains objects with no {' or '.join(id_fields)}"
        table.validate_cells(name, np.ones(len(text), bool), problem, _LIST_FORMAT_ADVICE)
    key_value_pairs = text.str.extract_all(rf"""{key_pattern}("[^"]*"|'[^']*'|[\w.-]+)""")
    return key_value_pairs.list.eval(pl.element().str.replace(f"^{key_pattern}", ""))


def _parse_list_literals(text: pl.Series, separators: str) -> pl.Series:
    """Splits literals such as `[1, 2]` and `{a,b}`. A quoted entry may contain a comma."""
    delimiters = r"\[\]{},|"
    if " " in separators and not text.str.contains(",", literal=True).any():
        delimiters += r"\s"  # NumPy prints arrays without commas
    return text.str.extract_all(rf""""[^"]*"|'[^']*'|[^{delimiters}\s][^{delimiters}]*""")


def explode_list_entries(lists: pl.Series) -> pl.DataFrame:
    """Returns the distinct, non-empty entries of each of `lists`, as the columns `row` (its index) and `entry`."""
    frame = lists.alias("entry").to_frame().with_row_index("row").explode("entry")
    return (
        frame.with_columns(pl.col("entry").str.strip_chars(" \t\"'"))
        .filter(pl.col("entry") != "")
        .unique(maintain_order=True)
    )


def explode_to_events(table: SourceTable, roles: Mapping[str, str]) -> SourceTable:
    """Returns `table` with one row for each event. `roles` maps each role to its column name.

    A list of items becomes one row for each item. If `roles` has an event column, rows of ignored types are dropped.
    """
    item_column = roles["item"]
    if "time" in roles and isinstance(table.frame[roles["time"]].dtype, pl.List):
        table = _explode_sequences(table, item_column)
    elif "shown" in roles or "item_list" in roles or _contains_item_lists(table.frame[item_column]):
        table = _explode_item_lists(table, roles)
    if "event" in roles:
        table = table.drop_rows(REASON_IGNORED_TYPE, mark_ignored_types(table, roles["event"]))
    return table


def mark_ignored_types(table: SourceTable, event_column: str) -> np.ndarray:
    """Returns a mask of the rows of `table` whose type in `event_column` is misspelt or is not a user's response."""
    event_types = table.read_labels(event_column)
    ignored_types = [name for name in event_types.drop_nulls().unique() if is_ignored_event_type(name)]
    if not ignored_types:
        return np.zeros(table.row_count, bool)
    return event_types.is_in(ignored_types).fill_null(False).to_numpy()


def _contains_item_lists(column: pl.Series) -> bool:
    """Returns whether an item column has lists. An id may contain a separator, so that needs a plural column name."""
    if not is_scalar_column(column):
        return True
    if normalize_name(column.name).endswith("s") and is_list_column(column, "[|,;]"):
        return True
    sample = column.drop_nulls().head(_SAMPLE_ROWS)
    return column.dtype == pl.String and len(sample) > 0 and sample.str.contains(r"^\[.*\]$").all()


def _replace_with_exploded(
    table: SourceTable, frame: pl.DataFrame, row_numbers: np.ndarray, list_column: str
) -> SourceTable:
    note = f"The lists in {list_column!r} make {len(row_numbers):,} events of {table.row_count:,} rows."
    return replace(table, frame=frame, row_numbers=row_numbers).add_notes(note)


def _explode_sequences(table: SourceTable, item_column: str) -> SourceTable:
    """Explodes rows that contain a user's items, timestamps and other values as parallel lists."""
    list_columns = [name for name, dtype in table.frame.schema.items() if isinstance(dtype, pl.List)]
    if item_column not in list_columns:
        all_rows = np.ones(table.row_count, bool)
        table.validate_cells(list_columns[0], all_rows, "is a list, but the item is not", "Split the row.")
    lengths = table.frame.select(pl.col(list_columns).list.len().fill_null(0))
    parallel_columns = [name for name in list_columns if lengths[name].equals(lengths[item_column])]
    item_counts = lengths[item_column].to_numpy()
    frame = table.filter_rows(item_counts > 0).frame.explode(parallel_columns)
    return _replace_with_exploded(table, frame, np.repeat(table.row_numbers, item_counts), item_column)


def _explode_item_lists(table: SourceTable, roles: Mapping[str, str]) -> SourceTable:
    """Explodes lists of chosen or shown items, repeats the other columns, and adds `IS_CHOSEN_COLUMN`."""
    item_column = roles["item"]
    list_column = roles.get("shown") or roles.get("item_list") or item_column
    # The left join keeps a row with no item, so that it is counted when it is dropped.
    row_indices = pl.select(row=pl.int_range(table.row_count, dtype=pl.UInt32))
    entries = row_indices.join(_build_event_entries(table, roles), "row", "left", maintain_order="left_right")

    columns = [column[entries["row"]] for column in table.frame if column.name not in (item_column, list_column)]
    columns.append(entries["entry"].alias(item_column))
    columns.append(entries["is_chosen"].fill_null(False).alias(IS_CHOSEN_COLUMN))
    frame = pl.DataFrame(columns)
    if "item_list" in roles and "position" in roles:
        list_positions = entries.select(pl.int_range(1, pl.len() + 1).over("row")).to_series()
        frame = frame.with_columns(pl.coalesce(roles["position"], list_positions))

    table = _replace_with_exploded(table, frame, table.row_numbers[entries["row"].to_numpy()], list_column)
    if "shown" in roles and "request" in roles:
        table = _drop_duplicate_impressions(table, roles)
    return table


def _drop_duplicate_impressions(table: SourceTable, roles: Mapping[str, str]) -> SourceTable:
    """Drops the impressions that are repeated because each click on a list logged the whole list."""
    key_columns = [pl.col(roles[role]) for role in ("user", "request", "item") if role in roles]
    is_chosen = pl.col(IS_CHOSEN_COLUMN)
    is_first_unchosen = pl.struct(key_columns).is_first_distinct() & ~is_chosen.any().over(key_columns)
    is_kept = is_first_unchosen | is_chosen | pl.col(roles["request"]).is_null()
    return table.drop_rows("duplicate", ~table.frame.select(is_kept).to_series().to_numpy())


def _build_event_entries(table: SourceTable, roles: Mapping[str, str]) -> pl.DataFrame:
    """Returns the columns `row`, `entry` and `is_chosen`, with one row for each chosen or shown item."""
    item_column = roles["item"]
    shown_column = roles.get("shown")
    if shown_column == item_column:
        return _parse_labelled_impressions(table, item_column)

    items = table.frame[item_column]
    if _contains_item_lists(items) or (shown_column and is_list_column(items, r"\|")):
        entries = _parse_item_entries(table, item_column)
    else:
        single_item_lists = clean_text_column(table.read_labels(item_column)).reshape((-1, 1)).arr.to_list()
        entries = explode_list_entries(single_item_lists)

    if "item_list" in roles:
        # Objects in the list are expected to use the item column's field name.
        id_fields = (item_column.rpartition(".")[2], *_ITEM_LIST_ID_FIELDS)
        list_entries = _parse_item_entries(table, roles["item_list"], id_fields)
        entries = pl.concat([entries, list_entries.join(entries, "row", "anti", maintain_order="left")])
    entries = entries.with_columns(is_chosen=True)
    if shown_column:
        shown_entries = _parse_item_entries(table, shown_column)
        entries = shown_entries.join(entries, ["row", "entry"], "full", coalesce=True, maintain_order="left_right")
    return entries


def _parse_labelled_impressions(table: SourceTable, name: str) -> pl.DataFrame:
    """Parses lists in which each entry ends in a click label, as in `N123-0 N456-1`."""
    entries = _parse_item_entries(table, name)
    if not entries["entry"].str.contains(r".[-:][01]$").all():
        raise InputError(
            f"{table.name}: {name!r} lists the items shown, but no column says which was chosen. "
            f"Name it with --column item=NAME or, if all were, use --column item={name} --column shown=."
        )
    return entries.with_columns(pl.col("entry").str.head(-2), is_chosen=pl.col("entry").str.ends_with("1"))


def _parse_item_entries(table: SourceTable, name: str, id_fields: Sequence[str] = _DEFAULT_ID_FIELDS) -> pl.DataFrame:
    lists = parse_list_column(table, name, "|,; ", id_fields)
    is_too_long = (lists.list.len() > MAX_ITEMS_PER_CELL).fill_null(False).to_numpy()
    problem = f"lists over {MAX_ITEMS_PER_CELL:,} items, which is the limit"
    table.validate_cells(name, is_too_long, problem, "Split the row.")
    return explode_list_entries(lists)
