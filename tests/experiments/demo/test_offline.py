"""`demo`, and the serving of its model in a world."""

import numpy as np
import pytest

import longplay
from longplay.arrays import SECONDS_PER_DAY
from longplay.experiments.demo import offline
from longplay.experiments.demo.offline import run_demo
from longplay.experiments.world_runner import WORLD_START_TIMESTAMP, build_world_events_frame, serve_in_world
from longplay.worlds.behaviours import build_behaviour_world, generated_tastes
from longplay.worlds.world import SIMULATION_DAYS

pytestmark = pytest.mark.heavy

USER_COUNT = 128
SEED = 0


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def demo_result(output_directory):
    """The result of a small demo, which has saved its files in `output_directory`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(offline, "DEMO_USER_COUNT", USER_COUNT)
        monkeypatch.setattr(offline, "SERVED_USER_COUNT", 64)
        monkeypatch.setattr("longplay.training.trainer.evaluate_validation_split", lambda *_: None)
        monkeypatch.setattr("longplay.scorers.fitters.MIN_SEQUENCE_EVENTS", 10**9)
        return run_demo(output_directory, SEED)


def test_planner_outperforms_myopic_in_the_world(demo_result):
    assert demo_result.lift.low > 0.3


@pytest.mark.usefixtures("demo_result")
def test_saved_log_matches_saved_model(output_directory):
    log = longplay.read_log(output_directory / "events.csv")
    model = longplay.load(output_directory / "model")
    assert log.events.row_count == model.log.events.row_count


@pytest.mark.usefixtures("demo_result")
def test_non_empty_output_directory_is_rejected(output_directory):
    with pytest.raises(longplay.InputError, match="not an empty directory"):
        run_demo(output_directory, SEED)


def test_lists_served_in_a_world_equal_those_of_recommend(demo_result):
    model = demo_result.model
    user = 5
    preferences = generated_tastes(USER_COUNT, offline.DEMO_ITEM_COUNT, SEED)
    world = build_behaviour_world("fatigue", preferences, SEED)
    event_users, served_events = serve_in_world(world, model, model.agent, np.array([user]), k=1, seed=1)
    start_timestamp = WORLD_START_TIMESTAMP + SIMULATION_DAYS * SECONDS_PER_DAY
    events = build_world_events_frame(event_users, served_events, start_timestamp)

    for row_index in range(0, 80, 7):
        recommendations = model.recommend(user, k=1, recent=events[:row_index], at=events["timestamp"][row_index])
        assert int(recommendations["item"][0]) == events["item_id"][row_index]
