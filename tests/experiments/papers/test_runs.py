"""The runs that `reproduce drn`, `reproduce idqn` and `reproduce drrm` plan."""

import polars as pl
import pytest

from longplay.experiments.offline_run import MOST_LIKED_AGENT
from longplay.experiments.papers import drn, drrm, idqn
from longplay.settings import Settings, validate_agent_name

SWEEP_TABLES = ["learning_rate", "discount"]
DEFAULT_SWEEP_LABELS = {"learning_rate": 0.0, "batch": 0, "value": 0.0}


@pytest.mark.parametrize("paper", [drn, idqn, drrm])
def test_every_run_is_valid_and_every_table_has_the_reference_agents(paper, shared_data):
    table_runs = [run for run in paper.generate_runs(shared_data, quick=False, seed=0) if run.labels]
    for run in table_runs:
        # `compute_result` is a partial application of `ExperimentSetup.evaluate_variant`.
        setup = run.compute_result.func.__self__
        _, agent, overrides = run.compute_result.args
        if agent != MOST_LIKED_AGENT:
            validate_agent_name(agent)
        Settings().apply_overrides(setup.get_tuned_settings(agent, overrides))

    labels = pl.DataFrame([{"table": run.table} | DEFAULT_SWEEP_LABELS | run.labels for run in table_runs])
    assert not labels.is_duplicated().any()
    comparison_labels = labels.filter(~pl.col("table").is_in(SWEEP_TABLES))
    for _, table_labels in comparison_labels.group_by("table", "world"):
        assert {"popularity", "myopic", "planner"} <= set(table_labels["agent"])
    if paper is idqn:
        # The paper's thirteen groups, the three references, the paper's recipe, and `myopic` with the towers.
        assert len(labels.filter(world="shop")) == 13 + 3 + 2
