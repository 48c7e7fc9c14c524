"""Adds and removes the apostrophe that stops a spreadsheet from evaluating a CSV cell as a formula."""

import polars as pl

# A cell that already has such an apostrophe gets one more, so that unescaping is the exact inverse.
_FORMULA_PREFIX_PATTERN = r"'*(?:\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r])"
# A plain id or a number, neither of which can call a function.
_HARMLESS_CELL_PATTERN = r"^([\w.-]*|\+[\d.]+|[-+][\d.]+[eE][-+]?\d+)$"


def escape_formulas(text: pl.Expr, *, escape_harmless: bool) -> pl.Expr:
    """Prefixes an apostrophe to cells of `text` that begin like a formula.

    Numbers and plain ids, such as `-3` and `-aB_x`, get one only with `escape_harmless`.
    """
    escaped = text.str.replace(f"^({_FORMULA_PREFIX_PATTERN})", "'$1")
    if escape_harmless:
        return escaped
    return pl.when(text.str.contains(_HARMLESS_CELL_PATTERN)).then(text).otherwise(escaped)


def unescape_formulas(text: pl.Expr) -> pl.Expr:
    """Removes from cells of `text` the apostrophe that `escape_formulas` adds."""
    return text.str.replace(f"^'({_FORMULA_PREFIX_PATTERN})", "$1")
