"""`reproduce_paper`. The agents have their own tests, so `popularity` replaces each of them here."""

import json

import pytest

from longplay.experiments.papers.runs import ExperimentSetup
from longplay.experiments.reproduce import render_paper_charts, reproduce_paper


@pytest.mark.parametrize(("paper", "chart_name"), [("drn", "retention"), ("idqn", "long_tails")])
def test_reproduction_returns_tables_claims_and_charts(paper, chart_name, shared_data, monkeypatch):
    evaluate_variant = ExperimentSetup.evaluate_variant

    def evaluate_popularity(setup, metrics, agent, overrides):
        return evaluate_variant(setup, metrics, "popularity", {})

    monkeypatch.setattr(ExperimentSetup, "evaluate_variant", evaluate_popularity)
    results = reproduce_paper(paper, shared_data, quick=True)

    decoded_results = json.loads(json.dumps(results, allow_nan=False))
    assert decoded_results["tables"]["online"][0]["reward"] > 1
    assert all(claim["gap"]["mean"] == 0 for claim in results["claims"])
    svg_by_file_name = render_paper_charts(results)
    assert svg_by_file_name[f"{chart_name}.svg"].startswith("<svg")
