import gc
import importlib
import os
from functools import cache
from pathlib import Path
from unittest import mock

import jax
import pytest
from hypothesis import settings
from user_simulator import UserSimulator

import longplay
from longplay.backend import jax_executor
from longplay.settings import get_agent_spec
from longplay.training.trainer import Trainer

# Unoptimised, these loops run about ten times as long, which outweighs the compilation that is saved.
OPTIMISED_FUNCTIONS = (
    "longplay.learning.optimizer:_run_round_on_copy",
    "longplay.learning.optimizer:_run_round_in_place",
    "longplay.agents.planner.rollouts:_simulate_visits",
    "longplay.agents.policy.actor_critic:_run_training_round",
    "longplay.worlds.rollout:_run_requests",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    directory = os.environ.get("LONGPLAY_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("needs the public data: set LONGPLAY_DATA to its directory")
    return Path(directory)


def enable_optimisation(function):
    """Returns the jitted `function`, which now compiles with XLA's optimisations in every test."""

    def call_optimised(*arguments, **keywords):
        was_disabled = jax.config.read("jax_disable_most_optimizations")
        jax.config.update("jax_disable_most_optimizations", False)
        try:
            return function(*arguments, **keywords)
        finally:
            jax.config.update("jax_disable_most_optimizations", was_disabled)

    call_optimised.original_function = function
    return call_optimised


def pytest_configure(config):
    """Workers and later runs share what is compiled."""
    jax.config.update("jax_compilation_cache_dir", str(config.rootpath / ".pytest_cache/compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")  # both cores are already busy
    os.environ.setdefault("PJRT_NPROC", "1")  # each worker has one core
    jax_executor.MAX_FUNCTIONS_ON_DISK = 0  # few tests would read a traced program that another had stored
    gc.set_threshold(100_000, 50, 100)  # tracing makes many objects, and few cycles
    for function_path in OPTIMISED_FUNCTIONS:
        module_name, function_name = function_path.split(":")
        module = importlib.import_module(module_name)
        setattr(module, function_name, enable_optimisation(getattr(module, function_name)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Most tests would spend longer optimising a program than running it."""
    jax.config.update("jax_disable_most_optimizations", item.get_closest_marker("heavy") is None)


@pytest.fixture(autouse=True)
def _skip_validation_lists(request, monkeypatch):
    """Compiling a report's held-out lists takes most tests longer than all else, so only those so marked have them."""
    if not request.node.get_closest_marker("reported"):
        monkeypatch.setattr("longplay.training.trainer.evaluate_validation_split", lambda *_: None)


@pytest.fixture
def restored_environment():
    """Restores the environment variables after the test. `longplay.cli.app.main` sets some."""
    with mock.patch.dict(os.environ):
        yield os.environ


@pytest.fixture
def no_sequence_models(monkeypatch):
    """For tests of planning, whose time would go to compiling them."""
    monkeypatch.setattr("longplay.scorers.fitters.MIN_SEQUENCE_EVENTS", 10**9)


@pytest.fixture
def no_networks(no_sequence_models, monkeypatch):
    monkeypatch.setattr("longplay.scorers.fitters.MAX_DEEPFM_ITEMS", 0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI provides all that the tests need, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("LONGPLAY_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def feed():
    """A small timed log with skips, whose users tire of a tag, and its items. Items 190-199 are never shown."""
    simulator = UserSimulator(users=150)
    events = simulator.generate_log(
        lambda request: -2.5 + 2.5 * request.same_tag[:, :2].any(1),
        lambda request: simulator.sample_items(request, simulator.items < 190),
        visit_count=8,
    )
    return events, simulator.build_items_frame().select("item_id", "tags")


@pytest.fixture(scope="session")
def trained(feed, tmp_path_factory):
    """Trains each agent on `feed` once. The research agents are brief here: what they learn has tests of its own."""
    events, items = feed
    full_trainer = Trainer(longplay.read_log(events, items=items), 0)
    brief_trainer = Trainer(longplay.read_log(events, items=items, settings={"effort": 0.03}), 0)
    model_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        model_directory = model_directory.parent

    @cache
    def train_model(agent):
        trainer = brief_trainer if get_agent_spec(agent).paper else full_trainer
        model = trainer.train(agent)
        model.save(model_directory / agent)
        return model

    @cache
    def get_model(agent):
        """May load another worker's model. A test of saving and loading calls `trained.fresh` instead."""
        if (model_directory / agent / "report.json").exists():
            return longplay.load(model_directory / agent)
        return train_model(agent)

    get_model.fresh = train_model
    return get_model
