"""Reports have exactly the keys and value types that `longplay.report.types` declares."""

import json
from pathlib import Path

import pytest
from pydantic import TypeAdapter

import longplay
from longplay.report.types import EvaluationReport, TrainingReport

MODEL_PATHS = sorted(Path(__file__).parents[1].glob("model/formats/*/*/model.safetensors"))


def assert_report_has_type(report, report_type):
    TypeAdapter(report_type).validate_json(json.dumps(report), strict=True, extra="forbid")


@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: "-".join(path.parts[-3:-1]))
def test_stored_report_matches_type(path):
    assert_report_has_type(longplay.load(path.parent).report, TrainingReport)


@pytest.mark.reported
def test_training_and_evaluation_reports_match_types(feed):
    events, items = feed
    model = longplay.train(longplay.read_log(events[:-500], items=items), "popularity")
    assert_report_has_type(model.report, TrainingReport)
    assert_report_has_type(model.evaluate(events), EvaluationReport)
