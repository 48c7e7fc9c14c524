"""Compiles and caches the functions that serve requests.

A model is flattened once, not at every call. Traced functions are exported to disk, so that a later process need not
trace them again.
"""

import hashlib
import os
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from cachetools import LRUCache

from longplay.backend.devices import replicate_tree, shard_batch
from longplay.runtime.compilation_cache import TRACED_DIRECTORY

MAX_FUNCTIONS_IN_MEMORY = 128
MAX_FUNCTIONS_ON_DISK = 512  # 0 disables the export to disk
# A class from any other package may have changed since an earlier process traced it.
_EXPORTABLE_PACKAGES = frozenset({"longplay", "builtins", "jax", "jaxlib", "numpy"})


class _ModelSignature(NamedTuple):
    """All that a trace depends on in the bound arguments."""

    structure: Any
    static_leaves: tuple  # None at the index of each array
    array_types: tuple


class _CallSignature(NamedTuple):
    """All that a trace depends on in one call, apart from the function."""

    batch_structure: Any
    static_arguments: tuple
    array_types: tuple


# Models with equal signatures, such as the versions that an online update produces, share their compiled functions.
_shared_functions: LRUCache[tuple, Callable] = LRUCache(MAX_FUNCTIONS_IN_MEMORY)
_shared_functions_lock = threading.Lock()  # batches run in threads, and `LRUCache` is not thread-safe


class CompiledFunctionCache:
    """Binds `model_arguments`, such as an agent and its catalogue, as the first arguments of compiled functions."""

    def __init__(self, *model_arguments: Any) -> None:
        module_names = set[str]()

        def record_module(node: Any) -> bool:
            module_names.add(type(node).__module__)
            return False

        leaves, structure = jax.tree.flatten(model_arguments, is_leaf=record_module)
        self._model_arrays = replicate_tree([leaf for leaf in leaves if eqx.is_array(leaf)])
        static_leaves = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        self._model_signature = _ModelSignature(structure, static_leaves, _get_array_types(self._model_arrays))
        package_names = {name.partition(".")[0] for name in module_names}
        self._is_exportable = package_names <= _EXPORTABLE_PACKAGES
        # Its keys omit the model's signature, which is slow to hash, and its entries are never evicted.
        self._functions: dict[tuple, Callable] = {}

    def __call__(self, function: Callable[..., tuple], batch: tuple, *static_arguments: Any) -> tuple[np.ndarray, ...]:
        """Computes `function(*model_arguments, *row, *static_arguments)` for each row of `batch`.

        Args:
            function: Returns a flat tuple of arrays for one row.
            batch: A tuple of array trees, with the rows on the first axis.
            static_arguments: Hashable values. Each distinct combination is compiled separately.

        Returns:
            The outputs of `function`, each stacked along a new first axis.
        """
        batch_arrays, batch_structure = jax.tree.flatten(batch)
        signature = _CallSignature(batch_structure, static_arguments, _get_array_types(batch_arrays))
        compiled_function = self._functions.get((function, signature))
        if compiled_function is None:
            compiled_function = self._get_shared_function(function, signature, batch_arrays)
            self._functions[function, signature] = compiled_function
        outputs = compiled_function(*self._model_arrays, *shard_batch(batch_arrays))
        return tuple(map(np.asarray, outputs))

    def _get_shared_function(self, function: Callable, signature: _CallSignature, batch_arrays: list) -> Callable:
        key = (function, signature, self._model_signature)
        with _shared_functions_lock:
            compiled_function = _shared_functions.get(key)
        if compiled_function is None:
            # Tracing takes seconds, so it must not hold the lock.
            compiled_function = self._compile_function(function, signature, batch_arrays)
            with _shared_functions_lock:
                _shared_functions[key] = compiled_function
        return compiled_function

    def _compile_function(self, function: Callable, signature: _CallSignature, batch_arrays: list) -> Callable:
        flat_function = jax.jit(_flatten_function(function, self._model_signature, signature))
        cache_directory = jax.config.values["jax_compilation_cache_dir"]
        if not (self._is_exportable and MAX_FUNCTIONS_ON_DISK and cache_directory):
            return flat_function
        key = (function.__module__, function.__name__, signature, self._model_signature, _get_code_versions())
        path = Path(cache_directory, TRACED_DIRECTORY, hashlib.sha256(repr(key).encode()).hexdigest())
        exported_function = _load_or_export_function(path, flat_function, [*self._model_arrays, *batch_arrays])
        return jax.jit(exported_function.call)


def _flatten_function(function: Callable, model_signature: _ModelSignature, signature: _CallSignature) -> Callable:
    """Returns `function`, vectorised over rows, as a function of the model's arrays and then the batch's."""
    model_array_count = len(model_signature.array_types)

    def apply_to_batch(*arrays: Any) -> tuple:
        model_arrays = iter(arrays[:model_array_count])
        leaves = [next(model_arrays) if leaf is None else leaf for leaf in model_signature.static_leaves]
        model_arguments = model_signature.structure.unflatten(leaves)
        batch = signature.batch_structure.unflatten(arrays[model_array_count:])

        def apply_to_row(*row: Any) -> tuple:
            return function(*model_arguments, *row, *signature.static_arguments)

        return tuple(jax.vmap(apply_to_row)(*batch))

    return apply_to_batch


def _get_array_types(arrays: list) -> tuple:
    return tuple((array.shape, array.dtype) for array in arrays)


@cache
def _get_code_versions() -> tuple:
    """Returns the library versions, the platform and the modification times of this package's source files."""
    package_directory = Path(__file__).parents[1]
    source_times = sorted((str(path), path.stat().st_mtime_ns) for path in package_directory.rglob("*.py"))
    return jax.__version__, eqx.__version__, jax.default_backend(), source_times


def _load_or_export_function(path: Path, jitted_function: Any, arrays: list) -> jax.export.Exported:
    """Loads the function at `path`. If it is missing or corrupt, traces `jitted_function` on `arrays` and saves it."""
    with suppress(OSError, zlib.error):  # zlib's checksum detects a corrupt file
        return jax.export.deserialize(bytearray(zlib.decompress(path.read_bytes())))
    input_types = [jax.ShapeDtypeStruct(array.shape, jax.dtypes.result_type(array)) for array in arrays]
    serialized_function = jax.export.export(jitted_function)(*input_types).serialize()
    with suppress(OSError):  # an unwritable cache costs only time
        _write_cache_entry(path, zlib.compress(serialized_function, level=1))
    return jax.export.deserialize(serialized_function)


def _write_cache_entry(path: Path, content: bytes) -> None:
    """Deletes the oldest entries beyond `MAX_FUNCTIONS_ON_DISK`, and writes `content` to `path` atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    entry_paths = sorted(path.parent.iterdir(), key=os.path.getmtime)
    for evicted_path in entry_paths[:-MAX_FUNCTIONS_ON_DISK]:
        evicted_path.unlink()
    with NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    Path(file.name).replace(path)
