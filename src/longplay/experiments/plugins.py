"""Plugins: user-defined agents and worlds, each loaded from a Python file."""

import runpy
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from longplay.errors import InputError
from longplay.model.model import Model
from longplay.training.trainer import Trainer


def is_plugin_path(name: str) -> bool:
    """Returns whether the agent or world `name` is the path of a Python file."""
    return name.endswith(".py")


@cache
def load_plugin_function(path: str, function_name: str) -> Callable[..., Any]:
    """Executes the Python file `path` and returns its function `function_name`. The result is cached."""
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    function = runpy.run_path(path).get(function_name)
    if not callable(function):
        raise InputError(f"{path} does not define {function_name}(). See examples/ for such a file.")
    return function


def train_agent_or_plugin(agent: str, trainer: Trainer, **overrides: Any) -> Model:
    """Trains a built-in agent or a plugin.

    Args:
        agent: An agent's name, or the path of a file that defines `train(log, seed)`.
        trainer: Supplies the log and the seed.
        **overrides: Settings that replace the log's. A plugin does not receive them.
    """
    if is_plugin_path(agent):
        train_plugin = load_plugin_function(agent, "train")
        return train_plugin(trainer.log, trainer.seed)
    return trainer.train(agent, **overrides)
