"""The argument and the result of an agent's fit function."""

from typing import NamedTuple

from longplay.agents.ann.index import ANNIndex
from longplay.agents.base import Agent
from longplay.logs.log import Log
from longplay.report.types import TrainingReport
from longplay.runtime.budget import TimeBudget
from longplay.scorers.base import TrainingData
from longplay.scorers.selection import SelectionResult
from longplay.settings import CommonSettings
from longplay.settings.spec import AlgorithmConfig, Stage
from longplay.training.indexing import build_index_if_needed
from longplay.training.shared import SharedState


class TrainingJob(NamedTuple):
    """The training of one agent. `log` and `data` are those of `shared`, with this agent's settings."""

    agent_name: str
    log: Log
    data: TrainingData
    seed: int
    budget: TimeBudget
    shared: SharedState

    def build_index(self, agent: Agent) -> ANNIndex | None:
        """Returns an approximate index for `agent`, or None if it ranks all items."""
        return build_index_if_needed(agent, self.data, self.shared.get_states, self.log.end_time, self.seed)

    def build_cache_key(self, config: AlgorithmConfig, stage: Stage) -> tuple:
        """Returns a key that is equal for jobs that give the same result at `stage`."""
        common_values = self.log.settings.model_dump(include=set(CommonSettings.model_fields))
        return self.agent_name, common_values, config.get_cache_key(stage)


class TrainedAgent(NamedTuple):
    """An agent, and what its model stores with it."""

    agent: Agent
    selection: SelectionResult  # of its head
    report: TrainingReport  # its sections of report.json
    ann_index: ANNIndex | None
    chosen_name: str | None = None  # the report's "chosen", if the fit function chose among agents
