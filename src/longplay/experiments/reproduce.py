"""`reproduce`: executes a paper's runs for each seed, and caches their results so that an interrupted call resumes."""

import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax

from longplay.errors import InputError
from longplay.experiments.papers import dorl, drn, drrm, idqn
from longplay.experiments.papers.runs import TUNED_SETTINGS, RunSpec
from longplay.experiments.simulate import summarise_seeds
from longplay.runtime.atomic_files import replace_file
from longplay.runtime.cluster import connect_cluster, map_tasks
from longplay.runtime.progress import enable_progress, track_progress
from longplay.runtime.resources import limit_blas_threads

# Each module defines `generate_runs`, `get_notes`, `evaluate_claims` and `render_charts`.
PAPERS = {"dorl": dorl, "drn": drn, "idqn": idqn, "drrm": drrm}
DEFAULT_SEED_COUNT = 5
RUNS_FILE = "longplay-runs.json"
QUICK_RUN_NOTE = "A quick run has few agents and a tenth of the training, so it can settle no claim."


class RunResultCache:
    """The results of completed runs.

    A key includes Longplay's version, the tuned settings and the arguments below, so a change to any is a cache miss.

    Args:
        output_directory: The directory in which the cache is persisted. With None, it is only in memory.
        paper: The paper's name.
        quick: Whether the runs are quick ones.
        data_directory: The directory of public datasets.
    """

    def __init__(self, output_directory: Path | None, paper: str, quick: bool, data_directory: Path | None) -> None:
        self.path = None if output_directory is None else output_directory / RUNS_FILE
        tuning_checksum = zlib.crc32(json.dumps(TUNED_SETTINGS).encode())
        data_path = None if data_directory is None else str(data_directory.resolve())
        self.key_prefix = [version("longplay"), tuning_checksum, paper, quick, data_path]
        self.results = self._load_results()

    def __getstate__(self) -> dict[str, Any]:
        """Omits the path, so that a copy on a cluster's worker does not write to the caller's directory."""
        return vars(self) | {"path": None}

    def build_key(self, run: RunSpec, seed: int) -> str:
        """Returns the cache key of `run` for `seed`."""
        return json.dumps([*self.key_prefix, run.table, run.labels, seed])

    def save_results(self, results_by_key: Mapping[str, Any]) -> None:
        """Adds `results_by_key` to the cache and persists it, unless the cache has all of the keys already."""
        if results_by_key.keys() <= self.results.keys():
            return
        self.results.update(results_by_key)
        if self.path is not None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self.path, json.dumps(self.results).encode())

    def _load_results(self) -> dict[str, Any]:
        if self.path is None or not self.path.exists():
            return {}
        try:
            return json.loads(self.path.read_text())
        except ValueError:
            raise InputError(f"{self.path} is not valid JSON. Delete it to start again.") from None


class RunResult(NamedTuple):
    """The result of a `RunSpec` for one seed."""

    cache_key: str
    table: str
    labels: dict[str, Any]
    value: Any  # what `RunSpec.compute_result` returned


def reproduce_paper(
    paper: str,
    data_directory: Path | None,
    *,
    quick: bool = False,
    seeds: int | None = None,
    output_directory: Path | None = None,
    ray: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Runs a paper's experiments, and tests its claims against the results.

    Args:
        paper: A key of `PAPERS`.
        data_directory: The directory of public datasets.
        quick: Whether to run a smoke test, with few agents and a tenth of the training.
        seeds: The number of seeds. The default is `DEFAULT_SEED_COUNT`, or 1 with `quick`.
        output_directory: The directory in which completed runs are cached.
        ray: The address of a Ray cluster. Each seed is then a task, whose runs are cached once it has finished.
        progress: Whether to print progress to standard error.

    Returns:
        `paper`, `tables` (lists of rows, by name), `figures` (lists of data points, by name), `claims` and `notes`.
    """
    if paper not in PAPERS:
        raise InputError(f"Unknown paper {paper!r}. Use one of: {', '.join(PAPERS)}.")
    paper_module = PAPERS[paper]
    cache = RunResultCache(output_directory, paper, quick, data_directory)
    if not seeds:
        seeds = 1 if quick else DEFAULT_SEED_COUNT
    if ray and data_directory is not None:
        data_directory = data_directory.absolute()  # a worker has a different working directory

    run_results: list[RunResult] = []
    with connect_cluster(ray), enable_progress(progress), limit_blas_threads():
        results_by_seed = map_tasks(_run_seed, range(seeds), paper_module.generate_runs, data_directory, quick, cache)
        for _, seed_results in zip(track_progress(range(seeds), "Seeds"), results_by_seed, strict=True):
            cache.save_results({result.cache_key: result.value for result in seed_results})
            run_results.extend(seed_results)

    tables = _build_tables(result for result in run_results if result.labels)
    figures = {result.table: result.value for result in run_results if not result.labels}
    notes = paper_module.get_notes(data_directory, quick)
    if quick:
        notes.append(QUICK_RUN_NOTE)
    return {
        "paper": paper,
        "tables": dict(tables),
        "figures": figures,
        "claims": paper_module.evaluate_claims(tables),
        "notes": notes,
    }


def render_paper_charts(results: Mapping[str, Any]) -> dict[str, str]:
    """Returns SVG charts of the `results` of `reproduce_paper`, by file name. It needs the `charts` extra."""
    svg_by_name = PAPERS[results["paper"]].render_charts(results["tables"], results["figures"])
    return {f"{name}.svg": svg for name, svg in svg_by_name.items()}


def _run_seed(
    generate_runs: Callable[..., Iterator[RunSpec]],
    data_directory: Path | None,
    quick: bool,
    cache: RunResultCache,
    seed: int,
) -> list[RunResult]:
    """Returns the result of each run for `seed`, and computes those that are not in `cache`."""
    results = []
    previous_world = None
    for run in generate_runs(data_directory, quick, seed):
        world = run.labels.get("world", previous_world)
        if world != previous_world and not quick:
            # This world's log has different array shapes, so the cached compiled functions would only use memory.
            jax.clear_caches()
        previous_world = world

        cache_key = cache.build_key(run, seed)
        if cache_key not in cache.results:
            cache.save_results({cache_key: run.compute_result()})
        results.append(RunResult(cache_key, run.table, run.labels, cache.results[cache_key]))
    return results


def _build_tables(run_results: Iterable[RunResult]) -> dict[str, list[dict[str, Any]]]:
    """Returns tables by name, with one row for each set of labels, which aggregates its `run_results` over seeds."""
    seed_metrics_by_row = defaultdict(list)
    for result in run_results:
        seed_metrics_by_row[result.table, tuple(result.labels.items())].append(result.value)
    tables = defaultdict(list)
    for (table, label_pairs), seed_metrics in seed_metrics_by_row.items():
        tables[table].append(dict(label_pairs) | summarise_seeds(seed_metrics))
    return tables
