"""Prints log summaries, training reports and evaluation reports to a terminal."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longplay.cli.output import print_line, print_table
from longplay.report.page import format_interval_bounds, format_number
from longplay.report.text import describe_warnings

CAPABILITY_LABELS = {
    "next_item": "the next item",
    "within_visits": "planning within visits",
    "returns": "planning for returns",
    "off_policy": "off-policy estimates",
}
OFF_POLICY_LEVELS = ("step", "list", "visit")

MetricsBySystem = dict[str, dict[str, Any]]  # a confidence interval by system, and then by the metric's label


def print_log_summary(summary: Mapping[str, Any]) -> None:
    """Prints the `summary` that `Log.summary` returned."""
    print_line("{events:,} events by {users:,} users on {items:,} items, in {visits:,} visits.".format(**summary))
    if summary["time"]:
        print_line("From {start} to {end} ({days:.1f} days).".format(**summary["time"]))
    print_line("Mean reward {mean_reward:.3g}; {skip_share:.0%} of events are skips.".format(**summary))

    column_rows = []
    for role, columns in summary["columns"].items():
        column_rows.append((role, columns if isinstance(columns, str) else ", ".join(columns)))
    print_table(("role", "column"), column_rows)
    for entity, feature_names in summary["features"].items():
        if feature_names:
            print_line(f"Features of the {entity}: {', '.join(feature_names)}")
    _print_log_warnings(summary)

    capability_rows = []
    for name, capability in summary["supports"].items():
        status = "yes" if capability["supported"] else f"no. {capability['reason']}"
        capability_rows.append((CAPABILITY_LABELS[name], status))
    print_table(("this log supports", ""), capability_rows)


def print_training_report(report: Mapping[str, Any]) -> None:
    """Prints the main results in a model's `report`."""
    _print_log_warnings(report["log"])
    for note in report.get("method", {}).get("notes", ()):
        print_line(f"Note: {note}")

    head = report["response_head"]
    _print_validation_scores(report["validation"], head["name"])
    if not head["beats_popularity"]:
        print_line(
            f"Warning: {head['name']} loses to popularity on these events. --agent auto never selects such a model."
        )
    for sentences in report.get("findings", {}).values():
        print_line(" ".join(sentences))
    if report.get("held_out"):
        _print_held_out_ndcg(report["held_out"])
    _print_verdict(report["verdict"])
    print_line(f"Chosen: {report['chosen']}, with {head['name']} as its response head.")


def print_model_location(model_directory: Path) -> None:
    """Prints where the model and its report were saved in `model_directory`."""
    print_line(f"Saved the model in {model_directory}. The whole report is {model_directory / 'report.html'}")


def print_evaluation(report: Mapping[str, Any]) -> None:
    """Prints the main results in the `report` that `Model.evaluate` returned."""
    print_line("{events:,} events by {users:,} users that the model was not trained on.".format(**report))
    for warning in describe_warnings(report):
        print_line(warning)

    off_policy = report["off_policy"]
    reward_estimates = _collect_reward_estimates(off_policy)
    _print_metric_table(_collect_metrics(report, reward_estimates))
    if reward_estimates:
        print_line(
            f"Rewards are doubly robust estimates, with {off_policy['propensities']} propensities; --out gives more."
        )
    else:
        print_line(f"No off-policy estimate. {_get_no_estimate_reason(off_policy)}")

    for baseline, comparison in report["comparisons"].items():
        print_line(f"Against {baseline}: {comparison['result']}. {comparison['reason']}")
    _print_verdict(report["verdict"])


def _print_log_warnings(summary: Mapping[str, Any]) -> None:
    for reason, row_count in summary["dropped"].items():
        print_line(f"Dropped or merged {row_count:,} rows: {reason}.")
    for note in summary["notes"]:
        print_line(f"Note: {note}")


def _print_validation_scores(validation: Mapping[str, Any], head_name: str) -> None:
    rows = []
    for name, score in validation["models"].items():
        annotation = "response head" if name == head_name else ""
        rows.append((name, f"{score:.4f}", annotation))
    print_table(("model", f"{validation['measure']} on {validation['events']:,} held-out events", ""), rows)


def _print_held_out_ndcg(evaluation: Mapping[str, Any]) -> None:
    entries = []
    for system, metrics in evaluation["ranking"].items():
        if metrics:
            entries.append(f"{system} {_format_interval(metrics['ndcg'])}")
    description = "; ".join(entries) if entries else "no held-out event is a positive"
    print_line(f"Held-out NDCG@{evaluation['k']}: {description}.")


def _print_verdict(verdict: Mapping[str, Any]) -> None:
    agent = verdict.get("agent", "planner").capitalize()
    print_line(f"\n{agent} against myopic: {verdict['long_term']}. {verdict['reason']}")
    if verdict.get("in_training"):
        print_line("In training: {long_term}. {reason}".format(**verdict["in_training"]))
    if verdict["next_steps"]:
        print_line(f"Next: {' '.join(verdict['next_steps'])}")


def _collect_reward_estimates(off_policy: Mapping[str, Any]) -> MetricsBySystem:
    """Returns the doubly robust reward estimates in the report's `off_policy` section."""
    estimates_by_system: MetricsBySystem = {}
    for level_name in OFF_POLICY_LEVELS:
        level = off_policy.get(level_name, {})
        for system, policy_result in level.get("policies", {}).items():
            if "estimates" not in policy_result:
                continue
            label = f"reward a {level_name}"
            if not level["whole"]:
                label += f", first {level['steps']} items"
            *_, doubly_robust_estimate = policy_result["estimates"].values()
            estimates_by_system.setdefault(system, {})[label] = doubly_robust_estimate
    return estimates_by_system


def _collect_metrics(report: Mapping[str, Any], reward_estimates: MetricsBySystem) -> MetricsBySystem:
    """Returns each system's ranking metrics, list metrics, `reward_estimates` and prediction metric, in that order."""
    prediction = report.get("prediction", {})
    prediction_scores = prediction.get("models", {})
    metrics_by_system = {}
    for system, ranking_metrics in report["ranking"].items():
        metrics = {f"{name}@{report['k']}": interval for name, interval in ranking_metrics.items()}
        metrics |= report["lists"][system]
        metrics |= reward_estimates.get(system, {})
        if system in prediction_scores:
            metrics[prediction["measure"]] = prediction_scores[system]
        metrics_by_system[system] = metrics
    return metrics_by_system


def _print_metric_table(metrics_by_system: MetricsBySystem) -> None:
    labels = dict.fromkeys(label for metrics in metrics_by_system.values() for label in metrics)
    rows = []
    for label in labels:
        cells = [_format_interval(metrics.get(label)) for metrics in metrics_by_system.values()]
        rows.append([label, *cells])
    print_table(("95% intervals over users", *metrics_by_system), rows, wide=True)


def _get_no_estimate_reason(off_policy: Mapping[str, Any]) -> str:
    """Returns the most general reason in the report's `off_policy` section for the absence of estimates."""
    step_level = off_policy.get("step", {})
    sections = [off_policy, step_level, *step_level.get("policies", {}).values()]
    return next(section["declined"] for section in sections if section.get("declined"))


def _format_interval(interval: Mapping[str, Any] | None) -> str:
    if not interval:
        return ""
    mean = format_number(interval["mean"])
    bounds = format_interval_bounds(interval)
    return f"{mean} ({bounds})" if bounds else mean
