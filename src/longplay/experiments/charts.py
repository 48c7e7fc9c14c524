"""SVG charts of a reproduction's results. Error bars are 95% confidence intervals over seeds.

Altair and vl-convert belong to the `charts` extra, so the functions that need them import them.
"""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import altair as alt

ResultRows = Sequence[Mapping[str, Any]]

CHART_LIBRARIES = ("altair", "vl_convert")
METRIC_TITLES = {"mcd": "MCD", "ctr": "CTR", "auc": "AUC", "map": "MAP", "similarity": "intra-list similarity"}
PANEL_FIELD = "where"  # a chart has one panel for each value of this field
PANEL_WIDTH_PIXELS = 240
PANEL_HEIGHT_PIXELS = 180


def has_chart_libraries() -> bool:
    """Returns whether the `charts` extra, which every `render_*` function needs, is installed."""
    return all(find_spec(library) is not None for library in CHART_LIBRARIES)


def render_bar_chart(rows: ResultRows, metric: str, title: str) -> str:
    """Returns an SVG chart named `title`, with a bar of `metric` for each of `rows`. Diamonds are published values."""
    import altair as alt

    agent_axis = alt.Y("agent:N", sort=None, title=None, axis={"labelLimit": 300})
    metric_axis = alt.X("mean:Q", title=_format_metric_title(rows, metric))
    chart = _build_metric_chart(rows, metric).encode(y=agent_axis)
    bars = chart.mark_bar(color="#9ecae1").encode(x=metric_axis)
    error_bars = chart.mark_rule().encode(x="low:Q", x2="high:Q")
    published_points = chart.mark_point(color="#d62728", shape="diamond", filled=True).encode(x="published:Q")
    return _render_panels(bars + error_bars + published_points, title, independent_axes=("x",))


def render_sweep_chart(rows: ResultRows, setting: str, metric: str, title: str) -> str:
    """Returns an SVG chart named `title`, of `metric` against each row's `value` of `setting`, one line per agent."""
    import altair as alt

    setting_axis = alt.X("value:O", title=setting, axis={"labelAngle": 0})
    metric_axis = alt.Y("mean:Q", title=_format_metric_title(rows, metric), scale={"zero": False})
    chart = _build_metric_chart(rows, metric).encode(x=setting_axis, color="agent:N")
    lines = chart.mark_line(point=True).encode(y=metric_axis)
    error_bars = chart.mark_rule().encode(y="low:Q", y2="high:Q")
    layers = (lines + error_bars).properties(height=PANEL_HEIGHT_PIXELS)
    return _render_panels(layers, title, independent_axes=("y",))


def render_heat_map(cells: ResultRows, x_field: str, y_field: str, value_field: str, title: str) -> str:
    """Returns an SVG heat map named `title`, of the `value_field` of `cells` by `x_field` and `y_field`."""
    import altair as alt

    x_axis = alt.X(f"{x_field}:O", axis={"labelAngle": 0})
    colour = alt.Color(f"{value_field}:Q", scale={"scheme": "blues"})
    chart = alt.Chart(alt.Data(values=list(cells)))
    rectangles = chart.mark_rect().encode(x=x_axis, y=f"{y_field}:O", color=colour)
    return _render_panels(rectangles, title, independent_axes=())


def render_count_chart(points: ResultRows, x_field: str, y_field: str, title: str, *, logarithmic: bool) -> str:
    """Returns an SVG chart named `title`, of the `y_field` of `points` against their `x_field`.

    It is a log-log scatter plot if `logarithmic` is true, and otherwise a line chart.
    """
    import altair as alt

    chart = alt.Chart(alt.Data(values=list(points)), width=PANEL_WIDTH_PIXELS)
    if logarithmic:
        scale = {"type": "log"}
        marks = chart.mark_circle()
    else:
        scale = {"type": "linear"}
        marks = chart.mark_line(point=True)
    marks = marks.encode(x=alt.X(f"{x_field}:Q", scale=scale), y=alt.Y(f"{y_field}:Q", scale=scale))
    return _render_panels(marks.properties(height=PANEL_HEIGHT_PIXELS), title, independent_axes=("x", "y"))


def _format_metric_title(rows: ResultRows, metric: str) -> str:
    if metric != "reward":
        return METRIC_TITLES.get(metric, metric.replace("_", " "))
    if rows[0]["protocol"] == "online":
        return "reward per user"
    return "reward per visit"


def _build_metric_chart(rows: ResultRows, metric: str) -> alt.Chart:
    """Returns a chart without marks, whose data is the confidence interval of `metric` in each of `rows`."""
    import altair as alt

    records = []
    for row in rows:
        panel = {PANEL_FIELD: f"{row['world']}, {row['protocol']}"}
        labels = {key: row.get(key) for key in ("agent", "value", "published")}
        records.append(panel | row["intervals"][metric] | labels)
    return alt.Chart(alt.Data(values=records), width=PANEL_WIDTH_PIXELS)


def _render_panels(chart: Any, title: str, independent_axes: Sequence[str]) -> str:
    """Returns `chart` as SVG, faceted by `PANEL_FIELD`. Each panel has its own scale on `independent_axes`."""
    import altair as alt
    import vl_convert

    panels = chart.facet(alt.Facet(f"{PANEL_FIELD}:N", title=None), columns=2, title=title)
    panels = panels.resolve_scale(**dict.fromkeys(independent_axes, "independent"))
    return vl_convert.vegalite_to_svg(panels.to_dict())
