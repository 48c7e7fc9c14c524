"""The registered algorithms, and the example in docs/how-to/add-an-algorithm.md."""

import inspect
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from pkgutil import resolve_name

import pytest
from markdown_it import MarkdownIt

import longplay
from longplay.settings import AGENT_NAMES, ALGORITHMS
from longplay.settings.listing import list_agent_keys

GUIDE = Path(__file__).parents[2] / "docs/how-to/add-an-algorithm.md"
END_OF_SPECS = ")\n\nALGORITHMS"

# Each user walks around a cycle of 30 items, so the next item follows from the latest one.
MARKOV_SCRIPT = """
import numpy as np, polars as pl, longplay
from longplay.training.trainer import Trainer

users, steps = np.divmod(np.arange(600), 10)
events = pl.DataFrame({"user_id": users, "item_id": (users + steps) % 30, "timestamp": 1_700_000_000 + 60 * steps})
log = longplay.read_log(events, settings={"successors": "4"})
Trainer(log, 0).train("markov").save("model")
model = longplay.load("model")
assert model.agent.head.members["markov"].successor_items.shape == (31, 4)
assert model.recommend([0, 1], k=1)["item"].to_list() == ["10", "11"]
"""


def run_python(script, **options):
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300, **options)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("spec", ALGORITHMS.values(), ids=list(ALGORITHMS))
def test_each_registered_path_resolves(spec):
    signature = inspect.signature(spec.import_fit_function())
    if spec.scorer is None:
        signature.bind("job", "config")
        return
    signature.bind("data", "context", config="config")
    if spec.scorer.candidate_condition:
        assert callable(resolve_name(spec.scorer.candidate_condition))


@pytest.mark.parametrize("agent", AGENT_NAMES)
def test_each_key_that_a_spec_names_is_in_its_config(agent):
    spec = ALGORITHMS[agent]
    config_keys = set(spec.config_class.model_fields)
    assert set(spec.config_class.hidden_keys) <= config_keys
    assert set(spec.config_class.paper_defaults) <= config_keys
    assert set(spec.search_space) <= set(list_agent_keys(agent))


def test_listing_the_settings_does_not_import_jax():
    run_python("""
import sys
from longplay.cli.app import app
app(["settings", "drn"], standalone_mode=False)
assert "jax" not in sys.modules
""")


def test_the_scorer_in_the_guide_trains_saves_and_recommends(tmp_path):
    tokens = MarkdownIt().parse(GUIDE.read_text(encoding="utf-8"))
    config_code, scorer_code, registration_code = [token.content for token in tokens if token.info == "python"]
    package = tmp_path / "src/longplay"
    shutil.copytree(Path(longplay.__file__).parent, package)

    with (package / "settings/algorithms.py").open("a", encoding="utf-8") as file:
        file.write(f"\n\n{config_code}")
    (package / "scorers/markov.py").write_text(scorer_code, encoding="utf-8")
    registry_path = package / "settings/registry.py"
    registry_code = registry_path.read_text(encoding="utf-8")
    registry_code = registry_code.replace(END_OF_SPECS, textwrap.indent(registration_code, "    ") + END_OF_SPECS)
    registry_path.write_text(registry_code, encoding="utf-8")

    run_python(MARKOV_SCRIPT, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(package.parent)})
