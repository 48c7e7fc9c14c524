"""Renders report.html: one file with no script or external resource. Charts are CSS boxes, so they fit any width."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from longplay.report.text import describe_warnings
from longplay.report.types import Interval

EN_DASH = "\u2013"
MINUS_SIGN = "\u2212"
DISPLAY_LABELS = {
    "map": "MAP",
    "ndcg": "NDCG",
    "mcd": "MCD",
    "auc": "AUC",
    "ips": "IPS",
    "period": "date and hour",
    "fitted_q": "fitted Q",
    "self_normalised": "self-normalised",
    "per_decision_doubly_robust": "per-decision doubly robust",
}


def format_label(key: str) -> str:
    """Returns the display name of the report key `key`."""
    return DISPLAY_LABELS.get(key, key.replace("_", " "))


def _choose_decimal_count(value: float) -> int:
    if abs(value) >= 10:
        return 1
    if abs(value) >= 0.01 or value == 0:
        return 3
    return 4


def format_number(value: float | None, style: str = "") -> str:
    """Returns `value` as text, or a dash if it is None.

    Args:
        value: The number.
        style: "" for a decimal, "%" for a percentage, "+points" for percentage points or "+milli" for thousandths.
            A leading "+", as in "+" and "+%", shows the sign of a positive number too.
    """
    if value is None:
        return EN_DASH
    sign = "+" if style.startswith("+") else ""
    unit = style.removeprefix("+")
    if unit == "milli":
        text = f"{1000 * value:{sign}.2f}"
    elif unit == "%":
        text = f"{100 * value:{sign}.1f}%"
    elif unit == "points":
        text = f"{100 * value:{sign}.1f}"
    else:
        text = f"{value:{sign}.{_choose_decimal_count(value)}f}"
    return text.replace("-", MINUS_SIGN)


def format_interval_bounds(interval: Mapping[str, Any], style: str = "") -> str:
    """Returns the bounds of `interval` as "low to high" in `format_number`'s `style`, or "" if they are unknown."""
    if interval["low"] is None:
        return ""
    return f"{format_number(interval['low'], style)} to {format_number(interval['high'], style)}"


def _get_chart_points(interval: Interval) -> dict[str, float]:
    """Returns the values to plot for `interval`. An unknown bound is plotted at the mean."""
    mean = interval["mean"] or 0.0  # a mean that is not finite is stored as null
    low = mean if interval["low"] is None else interval["low"]
    high = mean if interval["high"] is None else interval["high"]
    return {"low": low, "mean": mean, "high": high, "zero": 0.0}


def scale_intervals(intervals: Iterable[Interval]) -> list[dict[str, float]]:
    """Returns the "low", "mean", "high" and "zero" positions of each of `intervals`, in per cent of a common axis."""
    chart_rows = [_get_chart_points(interval) for interval in intervals]
    values = [0.0]
    for points in chart_rows:
        values.extend(points.values())
    axis_minimum = min(values)
    axis_width = (max(values) - axis_minimum) or 1
    positions = []
    for points in chart_rows:
        # Adding 0.0 turns a negative zero, which would be rendered with its sign, into zero.
        offsets = {name: value - axis_minimum + 0.0 for name, value in points.items()}
        positions.append({name: round(100 * offset / axis_width, 1) for name, offset in offsets.items()})
    return positions


@cache
def _create_template_environment() -> Any:
    from jinja2 import Environment, PackageLoader

    loader = PackageLoader(__package__, ".")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "format_label": format_label,
        "format_number": format_number,
        "format_bounds": format_interval_bounds,
        "format_count": "{:,}".format,
        "scale_intervals": scale_intervals,
        "describe_warnings": describe_warnings,
    }
    return environment


def render_template(name: str, **variables: Any) -> str:
    """Renders this package's template file `name` with `variables`."""
    return _create_template_environment().get_template(name).render(variables)


def render_report_page(report: Mapping[str, Any]) -> str:
    """Returns a training or evaluation `report` as an HTML document."""
    return render_template("page.html", report=report)


def render_report_fragment(report: Mapping[str, Any]) -> str:
    """Returns a training or evaluation `report` as HTML to embed in a notebook."""
    return render_template("report.html", report=report)


class Report(dict[str, Any]):
    """The content of report.json, as a dict that notebooks render. `longplay.report.types` lists its keys."""

    def render_html(self) -> str:
        """Returns the content of report.html."""
        return render_report_page(self)

    def _repr_html_(self) -> str:
        return render_report_fragment(self)
