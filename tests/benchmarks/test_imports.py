"""The benchmarks are too slow to run in the tests, so these check that they still match the package's names."""

import importlib
from pathlib import Path

import pytest

REPOSITORY_DIRECTORY = Path(__file__).parents[2]
BENCHMARKS_DIRECTORY = REPOSITORY_DIRECTORY / "benchmarks"


def list_benchmark_modules():
    """Returns the name of each module in benchmarks/ that needs no peer library."""
    module_names = []
    for path in sorted(BENCHMARKS_DIRECTORY.rglob("*.py")):
        if path.name == "__init__.py" or path.parent.name == "peers":
            continue
        module_path = path.relative_to(REPOSITORY_DIRECTORY).with_suffix("")
        module_names.append(".".join(module_path.parts))
    return module_names


@pytest.fixture(autouse=True)
def add_repository_to_import_path(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_DIRECTORY)


def test_modules_are_discovered():
    assert "benchmarks.__main__" in list_benchmark_modules()


@pytest.mark.parametrize("module_name", list_benchmark_modules())
def test_module_imports(module_name):
    module = importlib.import_module(module_name)
    assert Path(module.__file__).is_relative_to(BENCHMARKS_DIRECTORY)


def test_patched_attributes_exist():
    """Assigning to a renamed module constant raises no error, and would silently change what is measured."""
    a2c = importlib.import_module("benchmarks.scripts.a2c")
    double_dqn = importlib.import_module("benchmarks.scripts.double_dqn")
    report_timing = importlib.import_module("benchmarks.scripts.report_timing")
    assert hasattr(a2c.simulator, "POLICY_EVALUATION_VISITS")
    assert hasattr(double_dqn.q_learning, "DQN_BATCH_SIZE")
    for owner, name in report_timing.TIMED_FUNCTIONS:
        assert hasattr(owner, name)
