import equinox as eqx
import jax
import numpy as np
import pytest
from cachetools import LRUCache

from longplay.backend import jax_executor
from longplay.backend.jax_executor import CompiledFunctionCache
from longplay.nets.layers import Dense
from longplay.scorers.ensemble import ScorerEnsemble

LAYER = Dense(np.eye(2, dtype=np.float32), np.ones(2, np.float32))
ROWS = np.ones((3, 2), np.float32)
traced_factors = []


class ThirdPartyLayer(eqx.Module):
    def __call__(self, inputs):
        return inputs


def apply_scaled_layer(layer, row, factor):
    traced_factors.append(factor)
    return (factor * layer(row),)


def run_compiled_layer(layer, factor):
    (outputs,) = CompiledFunctionCache(layer)(apply_scaled_layer, (ROWS,), factor)
    return outputs.tolist()


def clear_memory_cache():
    """Simulates a new process, which has only the disk cache."""
    jax_executor._shared_functions.clear()


@pytest.fixture(autouse=True)
def _use_empty_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(jax_executor, "MAX_FUNCTIONS_ON_DISK", 8)
    original_directory = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    traced_factors.clear()
    clear_memory_cache()
    yield
    jax.config.update("jax_compilation_cache_dir", original_directory)


def test_new_process_reuses_the_trace_with_different_weights():
    assert run_compiled_layer(LAYER, 2) == [[4, 4]] * 3
    clear_memory_cache()
    layer_without_bias = Dense(LAYER.weight, np.zeros_like(LAYER.bias))
    assert run_compiled_layer(layer_without_bias, 2) == [[2, 2]] * 3
    assert run_compiled_layer(LAYER, 3) == [[6, 6]] * 3
    assert traced_factors == [2, 3]


def compute_reward(head, linear_predictor):
    return (head.reward(linear_predictor),)


def test_models_with_different_static_fields_do_not_share_a_compiled_function():
    batch = (np.zeros(1, np.float32),)
    for feedback_type, expected in (("binary", 0.5), ("real", 0)):
        head = ScorerEnsemble({}, {}, ROWS[0, 0], ROWS[0], feedback_type)
        (rewards,) = CompiledFunctionCache(head)(compute_reward, batch)
        assert rewards == expected
        clear_memory_cache()


def test_third_party_class_is_traced_in_each_process():
    for _ in range(2):
        assert run_compiled_layer(ThirdPartyLayer(), 2) == [[2, 2]] * 3
        clear_memory_cache()
    assert traced_factors == [2, 2]


def test_corrupt_cache_entry_is_traced_again(tmp_path):
    run_compiled_layer(LAYER, 5)
    clear_memory_cache()
    (entry_path,) = tmp_path.glob("traced/*")
    entry_path.write_bytes(entry_path.read_bytes()[:100])
    assert run_compiled_layer(LAYER, 5) == [[10, 10]] * 3


def test_least_recently_used_function_is_evicted_from_memory(monkeypatch):
    monkeypatch.setattr(jax_executor, "_shared_functions", LRUCache(2))
    for factor in (1, 2, 1, 3, 1, 2):
        run_compiled_layer(ThirdPartyLayer(), factor)
    assert traced_factors == [1, 2, 3, 2]
