"""What the registry records about an algorithm. Functions and classes are named by "module:attribute" paths."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict


class Stage(IntEnum):
    """The stages of an agent, in order. In a key's annotation, the first stage that the key affects."""

    DATASET = 0
    HEAD = 1  # the default
    VALUE = 2  # the long-term value function
    AGENT = 3
    SERVING = 4


class AlgorithmConfig(BaseModel):
    """The hyperparameters of one algorithm. Each field is a `--set` key.

    A field is annotated `Annotated[type, Field(default=..., description=...)]`. Algorithms that share a key share
    that annotation, and assign to the field to change its default.

    Attributes:
        paper_defaults: The defaults that differ under `recipe=paper`.
        hidden_keys: Keys that `longplay settings AGENT` omits and `tune` rejects, although the model records them.
    """

    # `Settings` has validated the values, so a validator is rarely needed and would slow the import.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    paper_defaults: ClassVar[Mapping[str, Any]] = {}
    hidden_keys: ClassVar[tuple[str, ...]] = ()

    def get_cache_key(self, stage: Stage) -> dict[str, Any]:
        """Returns the values that affect `stage` or an earlier stage."""
        values = {}
        for key, field_info in type(self).model_fields.items():
            markers = [marker for marker in field_info.metadata if isinstance(marker, Stage)]
            if min(markers, default=Stage.HEAD) <= stage:
                values[key] = getattr(self, key)
        return values


class MemoryEstimate(NamedTuple):
    """The coefficients of an algorithm's peak memory, which `training.memory_estimate` applies to a log."""

    embedding_copies: int = 1  # of user and item tables with `width` columns
    item_matrix_copies: int = 0  # of an item-by-item matrix, capped at `ease_memory_mb`
    bytes_per_engagement_row: int = 0


@dataclass(frozen=True, kw_only=True)
class ScorerTraits:
    """How model selection treats a scorer.

    Attributes:
        is_candidate: Whether `auto`, `planner`, `myopic` and `blend` fit it.
        candidate_condition: The path of a predicate on `TrainingData` that must also hold for them to fit it.
        priority: Candidates are fitted in ascending order of this, so a short budget skips the highest.
        relative_cost: Its weight when the time budget is divided among the candidates.
        min_seconds: Its minimum fitting time on any log.
        seconds_per_million_events: Its additional time, in passes that cannot be interrupted.
        is_personalised: If false, its head gets no tie-breakers and no term for repeats.
        reads_item_features: If false, a content scorer breaks its ties.
        is_slow_to_rank: Whether it is validated on fewer events, because scoring the catalogue is slow.
    """

    is_candidate: bool = True
    candidate_condition: str | None = None
    priority: int = 100
    relative_cost: float = 10
    min_seconds: float = 8
    seconds_per_million_events: float = 0.5
    is_personalised: bool = True
    reads_item_features: bool = False
    is_slow_to_rank: bool = False


@dataclass(frozen=True)
class AlgorithmSpec:
    """The registration of one agent or scorer.

    Attributes:
        name: The value of `--agent`, and a scorer's name in a head.
        config_class: Its hyperparameters.
        fit: The path of its fit function, which is imported on use. An agent's is `fit(job, config) -> TrainedAgent`.
            A scorer's is `fit(data, fit_context, config) -> FitResult`.
        memory: The coefficients of its peak memory in training.
        search_space: The default ranges of `tune`, by key: a tuple of values, or "LOW..HIGH".
        stored_classes: Class paths by stored tag, for the classes that it adds to the model file format.
        scorer: Makes it a scorer. The agent of the same name ranks by that scorer alone.
        is_agent: Whether `--agent` accepts the name.
        supports_incremental: Whether `train --from` can update the agent by refitting the scorers of its head.
        tuning_proxy: The agent that `tune` trains instead, if any.
        is_tuned_by_ranking: Whether `tune` evaluates its lists on any log, as its predictions ignore its policy.
        paper: The paper that proposes the algorithm or uses it as a baseline.
    """

    name: str
    config_class: type[AlgorithmConfig]
    fit: str
    memory: MemoryEstimate = field(default_factory=MemoryEstimate)
    search_space: Mapping[str, Any] = field(default_factory=dict)
    stored_classes: Mapping[str, str] = field(default_factory=dict)
    scorer: ScorerTraits | None = None
    is_agent: bool = True
    supports_incremental: bool = False
    tuning_proxy: str | None = None
    is_tuned_by_ranking: bool = False
    paper: str | None = None

    def import_fit_function(self) -> Any:
        """Imports and returns the function that `fit` names."""
        return resolve_name(self.fit)
