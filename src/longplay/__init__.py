"""Recommenders that maximise a user's reward over the current visit and later visits."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from longplay.errors import InputError
from longplay.runtime.resources import enable_compilation_cache

if TYPE_CHECKING:
    from longplay.experiments.simulate import simulate
    from longplay.logs.log import Log
    from longplay.logs.reader import read_log
    from longplay.model.model import Model, load
    from longplay.training.train import train, train_from
    from longplay.training.tuning.tune import tune

__all__ = ["InputError", "Log", "Model", "load", "read_log", "simulate", "train", "train_from", "tune"]

# These are imported on first use, so that `--help` and `inspect` do not import JAX.
_MODULE_BY_EXPORT = {
    "Log": "longplay.logs.log",
    "read_log": "longplay.logs.reader",
    "Model": "longplay.model.model",
    "load": "longplay.model.model",
    "simulate": "longplay.experiments.simulate",
    "train": "longplay.training.train",
    "train_from": "longplay.training.train",
    "tune": "longplay.training.tuning.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'longplay' has no attribute {name!r}")
    enable_compilation_cache()
    module = import_module(_MODULE_BY_EXPORT[name])
    return getattr(module, name)
