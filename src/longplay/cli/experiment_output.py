"""Prints the results of `simulate`, `reproduce` and `demo` to a terminal."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from longplay.cli.output import print_line, print_table

if TYPE_CHECKING:
    from longplay.experiments.demo.offline import DemoResult

ResultRows = Sequence[Mapping[str, Any]]

LABEL_COLUMNS = ("agent", "value", "learning_rate", "batch")
HEADINGS_BY_PROTOCOL = {
    "held-out": "{world}, held-out events, the whole catalogue ranked",
    "environment": "{world}, new users of a Gymnasium environment",
    "online": "{world}, a generated world, served online",
}
DEFAULT_HEADING = "{world}, protocol {protocol}, {window} window. Simulated users"
MEMORISATION_WARNING_FRACTION = 0.25  # of the world's reward matrix that is in the log


def print_result_rows(title: str, rows: ResultRows) -> None:
    """Prints `rows` as one table per world and protocol, each with a heading that starts with `title`."""
    rows_by_table: dict[tuple[str, str], list[Mapping[str, Any]]] = {}
    for row in rows:
        rows_by_table.setdefault((row["world"], row["protocol"]), []).append(row)
    for table_rows in rows_by_table.values():
        _print_table_heading(title, table_rows[0])
        _print_result_table(table_rows)


def print_reproduction(results: Mapping[str, Any]) -> None:
    """Prints the tables, claims and notes in the `results` of `reproduce_paper`."""
    for name, rows in results["tables"].items():
        print_result_rows(name.replace("_", " ").capitalize(), rows)
    claim_rows = [
        (claim["world"], claim["protocol"], claim["claim"], claim["found"], _format_interval(claim["gap"]))
        for claim in results["claims"]
    ]
    print_table(("world", "protocol", "published claim", "here it", "gap"), claim_rows, wide=True)
    for note in results["notes"]:
        print_line(note)


def print_demo_results(result: DemoResult) -> None:
    """Prints each agent's returns and the planner's lift, from the demo's `result`."""
    print_line("\nThese users are simulated: they leave when a topic repeats. The model saw only their log.")
    rows = []
    for agent, returns in result.returns_by_agent.items():
        visit_count = returns.visit_count.sum()
        reward_per_user = returns.total_reward.mean()
        reward_per_visit = returns.total_reward.sum() / visit_count
        items_per_visit = returns.step_count.sum() / visit_count
        rows.append((agent, f"{reward_per_user:.1f}", f"{reward_per_visit:.2f}", f"{items_per_visit:.1f}"))
    print_table(("the next 14 days", "reward per user", "reward per visit", "items per visit"), rows)
    lift = result.lift
    print_line(f"planner earns {lift.mean:+.0%} against myopic (95% interval {lift.low:+.0%} to {lift.high:+.0%}).")


def _print_table_heading(title: str, row: Mapping[str, Any]) -> None:
    heading = HEADINGS_BY_PROTOCOL.get(row["protocol"], DEFAULT_HEADING).format_map(row)
    print_line(f"{title}: {heading}; seeds: {row['seeds']}; ± 95% over seeds.")
    logged_fraction = row.get("cells_logged", 0)
    if logged_fraction > MEMORISATION_WARNING_FRACTION:
        print_line(f"The log contains {logged_fraction:.0%} of this world's rewards, so memorisation scores well.")


def _print_result_table(rows: ResultRows) -> None:
    label_columns = [column for column in LABEL_COLUMNS if column in rows[0]]
    metrics = list(rows[0]["intervals"])
    has_published_values = any(row.get("published") for row in rows)

    columns = [*label_columns, *metrics]
    if has_published_values:
        columns.append("published")
    header = [column.replace("_", " ").replace("mcd", "MCD") for column in columns]

    formatted_rows = []
    for row in rows:
        cells = [str(row[column]) for column in label_columns]
        cells += [_format_interval(row["intervals"][metric]) for metric in metrics]
        if has_published_values:
            cells.append(str(row["published"] or ""))
        formatted_rows.append(cells)
    print_table(header, formatted_rows, wide=True)


def _format_interval(interval: Mapping[str, Any]) -> str:
    """Returns the mean of `interval`, and the distance to its upper bound if it has one."""
    mean = interval["mean"]
    if mean is None:
        return ""
    if interval["high"] is None:
        return f"{mean:.3g}"
    return f"{mean:.3g} ±{interval['high'] - mean:.2g}"
