"""The search loop of `tune`, with Optuna's tree-structured Parzen estimator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from longplay.runtime.cluster import map_tasks
from longplay.runtime.progress import log_progress, track_progress
from longplay.settings import Settings, get_agent_spec
from longplay.training.tuning.ranges import SearchSpace, get_setting_value
from longplay.training.tuning.trial import TrialResult, TuningSplit, run_trial

if TYPE_CHECKING:
    from optuna import Study

# The number of trials that are proposed together. It is independent of the cluster's size, so that the trials are too.
TRIAL_BATCH_SIZE = 8


class Trial(NamedTuple):
    """The values of the searched keys, and the result of training with them."""

    overrides: dict[str, Any]
    result: TrialResult


class _TrialRunner:
    """Runs the trials of `agent` on `split` from `seed`, and trains only once for repeated values."""

    def __init__(self, split: TuningSplit, agent: str, seed: int) -> None:
        self.split = split
        self.agent = agent
        self.seed = seed
        self._results: dict[tuple, TrialResult] = {}

    def run_batch(self, batch: list[dict[str, Any]]) -> list[Trial]:
        """Returns a trial for each set of overrides in `batch`."""
        cache_keys = [tuple(overrides.values()) for overrides in batch]
        pending = {key: overrides for key, overrides in zip(cache_keys, batch, strict=True) if key not in self._results}
        results = map_tasks(run_trial, pending.values(), self.split, self.agent, self.seed)
        for (cache_key, overrides), result in zip(pending.items(), results, strict=True):
            self._results[cache_key] = result
            assignments = " ".join(f"{key}={value}" for key, value in overrides.items())
            summary = result.error_message or f"{self.split.metric} {result.mean_value:.4f}"
            log_progress(f"Tried {assignments}: {summary}")
        return [Trial(overrides, self._results[key]) for key, overrides in zip(cache_keys, batch, strict=True)]


def run_search(split: TuningSplit, agent: str, seed: int, space: SearchSpace, trial_count: int) -> list[Trial]:
    """Runs `trial_count` trials of `agent` on `split`, sampled from `space` with `seed`. The first has the defaults."""
    from optuna.trial import create_trial

    defaults = get_default_values(split.training_log.settings, agent, space)
    are_defaults_in_space = all(space[key].has_value(value) for key, value in defaults.items())
    distributions = {key: value_range.build_distribution() for key, value_range in space.items()}
    runner = _TrialRunner(split, agent, seed)
    trials: list[Trial] = []

    with _create_study(seed) as study:
        for batch_start in track_progress(range(0, trial_count, TRIAL_BATCH_SIZE), "Trials"):
            is_first_batch = batch_start == 0
            fixed_overrides = [defaults] if is_first_batch else []
            proposal_count = min(TRIAL_BATCH_SIZE, trial_count - batch_start) - len(fixed_overrides)
            proposals = [study.ask(distributions) for _ in range(proposal_count)]
            proposed_overrides = [_round_values(space, proposal.params) for proposal in proposals]

            batch_trials = runner.run_batch(fixed_overrides + proposed_overrides)
            trials += batch_trials
            for proposal, trial in zip(proposals, batch_trials[len(fixed_overrides) :], strict=True):
                study.tell(proposal, trial.result.compute_loss(split.metric))
            if is_first_batch and are_defaults_in_space:
                default_loss = trials[0].result.compute_loss(split.metric)
                study.add_trial(create_trial(params=defaults, distributions=distributions, value=default_loss))
    return trials


def get_default_values(settings: Settings, agent: str, space: SearchSpace) -> dict[str, Any]:
    """Returns the value that `agent` uses under `settings` for each key of `space`."""
    config = settings.build_config(get_agent_spec(agent).config_class)
    agent_settings = settings.record_config(config)
    return {key: get_setting_value(agent_settings, key) for key in space}


def _round_values(space: SearchSpace, values: dict[str, Any]) -> dict[str, Any]:
    return {key: value_range.round_value(values[key]) for key, value_range in space.items()}


@contextmanager
def _create_study(seed: int) -> Iterator[Study]:
    import optuna

    previous_verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        sampler = optuna.samplers.TPESampler(
            seed=seed % 2**32, n_startup_trials=TRIAL_BATCH_SIZE - 1, constant_liar=True
        )
        yield optuna.create_study(sampler=sampler)
    finally:
        optuna.logging.set_verbosity(previous_verbosity)
