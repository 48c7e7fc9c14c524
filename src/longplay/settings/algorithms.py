"""The config class of each algorithm. This module imports no JAX, so that the command line starts quickly."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from longplay.settings import keys
from longplay.settings.spec import AlgorithmConfig, Stage

# Scorers


class ScorerConfig(AlgorithmConfig):
    """A scorer with no hyperparameters of its own, and the base class of the others."""

    search: keys.Search


class EASEConfig(ScorerConfig):
    """EASE (Steck, 2019)."""

    ease_memory_mb: keys.EASEMemory


class EmbeddingConfig(ScorerConfig):
    """Matrix factorisation and the sequence models."""

    width: keys.Width


class DeepFMConfig(AlgorithmConfig):
    """The DeepFM ensemble, which is the reward model of DORL and its baselines."""

    negatives: Annotated[
        int,
        Field(
            default=0,
            ge=0,
            le=16,
            description="Negative samples for each of DeepFM's rows. At least 1 with implicit feedback.",
        ),
    ]


# Model selection and planning


def _split_names(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [name.strip() for name in value.split(",") if name.strip()]


class ModelSelectionConfig(ScorerConfig):
    """`myopic` and `blend`. `width` and `ease_memory_mb` configure their candidate scorers."""

    width: keys.Width
    ease_memory_mb: keys.EASEMemory
    also: Annotated[
        tuple[Literal["windows", "towers", "memory"], ...],
        Field(
            default=(), description="More response models to blend, such as windows,memory: windows, towers or memory."
        ),
        BeforeValidator(_split_names),
    ]
    conservatism: keys.Conservatism = 0.35
    candidates: keys.Candidates


class PlannerConfig(ModelSelectionConfig):
    """`planner` and `auto`."""

    horizon_days: Annotated[float, Field(default=14, gt=0, description="Days over which reward per user is maximised.")]
    pessimism: Annotated[
        float,
        Field(
            default=0.5, ge=0, description="Standard deviations of the ensemble's disagreement counted against an item."
        ),
    ]


# DORL and its baselines


class PolicyConfig(DeepFMConfig):
    """A neural policy over a fixed set of actions."""

    encoder: Annotated[
        Literal["mean", "gru", "lstm", "attention", "memory"],
        Field(
            default="mean", description="How the visit's latest events are read: mean, gru, lstm, attention or memory."
        ),
    ]
    history: keys.History
    personal: Annotated[bool, Field(default=True, description="Whether the user's DeepFM vector is read too.")]
    actions: Annotated[
        int, Field(default=4096, ge=2, le=16_384, description="The most liked items, among which the policy chooses.")
    ]
    discount: keys.Discount
    learning_rate: keys.LearningRate


class MOPOConfig(PolicyConfig):
    """MOPO, which penalises the reward model's uncertainty."""

    uncertainty_weight: Annotated[
        float, Field(default=0.05, ge=0, description="The weight of the ensemble's maximum variance.")
    ]


class DORLConfig(MOPOConfig):
    """DORL, which adds the logging policy's entropy to MOPO's reward."""

    entropy_weight: Annotated[
        float, Field(default=0.05, ge=0, description="The weight of the logging policy's entropy.")
    ]
    entropy_over: Annotated[
        Literal["items", "tags"], Field(default="items", description="What entropy counts: items or tags.")
    ]


class DQNConfig(PolicyConfig):
    """Double DQN in the learned environment."""

    epsilon: keys.Epsilon


class BCQConfig(PolicyConfig):
    """Batch-constrained Q-learning."""

    support: Annotated[
        float,
        Field(
            default=0.3,
            ge=0,
            le=1,
            description="The minimum ratio of an item's logging probability to the highest one.",
        ),
    ]


class CQLConfig(PolicyConfig):
    """Conservative Q-learning."""

    conservatism: keys.Conservatism


class NoRepeatConfig(DeepFMConfig):
    """The greedy bandit that avoids recent tags."""

    no_repeat: Annotated[int, Field(default=4, ge=1, le=32, description="The latest items whose tags are avoided.")]


class EpsilonGreedyConfig(DeepFMConfig):
    """The epsilon-greedy bandit."""

    epsilon: keys.Epsilon


class UCBConfig(DeepFMConfig):
    """The UCB1 bandit."""

    optimism: keys.Optimism


# DRN, IDQN, DRRM and their baselines


class NetworkConfig(AlgorithmConfig):
    """A network over item embeddings that is trained with AdamW."""

    width: keys.Width
    history: keys.History = 8
    learning_rate: keys.LearningRate = 3e-3
    batch: keys.Batch
    weight_decay: keys.WeightDecay
    conservatism: keys.Conservatism = 0.5


class RankerConfig(NetworkConfig):
    """A ranker of retrieved candidates, which can also learn online. `fm` and `wide-deep` need no more than this.

    Attributes:
        is_closed_form: Whether online updates solve a ridge regression instead of taking gradient steps.
        alternates_dbgd_slots: Whether DBGD's two networks take turns, instead of being interleaved at random.
    """

    hidden_keys: ClassVar[tuple[str, ...]] = ("skips", "time_order", "activeness_weight")
    is_closed_form: ClassVar[bool] = False
    alternates_dbgd_slots: ClassVar[bool] = False

    candidates: keys.Candidates
    retrieve: keys.Retrieve
    vote: Annotated[
        bool, Field(default=True, description="Whether the retriever's score is blended with the network's.")
    ]
    skips: Annotated[bool, Field(default=True, description="Whether the user's skips are read."), Stage.DATASET]
    time_order: Annotated[
        bool, Field(default=True, description="Whether the towers read a history in order, or its mean."), Stage.DATASET
    ]
    activeness_weight: keys.ActivenessWeight
    exploration: keys.Exploration
    epsilon: keys.Epsilon
    temperature: Annotated[
        float,
        Field(default=0.03, gt=0, description="The Boltzmann temperature, as a fraction of the reward scale."),
        Stage.SERVING,
    ]
    minor_minutes: keys.MinorMinutes
    major_minutes: keys.MajorMinutes
    major_requests: keys.MajorRequests


class LinearRankerConfig(RankerConfig):
    """Logistic regression."""

    hidden_keys = (*RankerConfig.hidden_keys, "history")


class LinUCBConfig(RankerConfig):
    """LinUCB. `weight_decay` is its ridge penalty, in thousands."""

    hidden_keys = (*RankerConfig.hidden_keys, "history", "learning_rate", "batch")
    is_closed_form = True

    optimism: keys.Optimism


_COLD_START_DEFAULTS: Mapping[str, Any] = {
    "warm_start": False,
    "retrieve": False,
    "conservatism": 0.0,
    "learning_rate": 1e-3,
}


class QRankerConfig(RankerConfig):
    """A ranker that learns a long-term value by double Q-learning.

    Attributes:
        is_across_visits: Whether an episode continues into the user's next visit even without an activeness reward.
    """

    paper_defaults = _COLD_START_DEFAULTS
    is_across_visits: ClassVar[bool] = False

    recipe: keys.Recipe
    warm_start: keys.WarmStart
    discount: keys.Discount = 0.4
    cautious: Annotated[
        bool,
        Field(default=True, description="Whether advantages are shrunk by a factor estimated on held-out users."),
        Stage.VALUE,
    ]
    dueling: Annotated[bool, Field(default=True, description="Whether Q is a state's value plus an item's advantage.")]
    exploration: keys.Exploration = "dbgd"


class DRNConfig(QRankerConfig):
    """DRN."""

    paper_defaults: ClassVar[Mapping[str, Any]] = {**_COLD_START_DEFAULTS, "activeness_weight": 0.05}
    hidden_keys = ("skips", "time_order")
    is_across_visits = True


class IDQNConfig(QRankerConfig):
    """IDQN."""

    hidden_keys = ()
    alternates_dbgd_slots = True

    history: keys.History = 5
    activeness_weight: keys.ActivenessWeight = 0.0
    minor_minutes: keys.MinorMinutes = 0
    major_minutes: keys.MajorMinutes = 0
    major_requests: keys.MajorRequests = 64


class DDPGConfig(NetworkConfig):
    """DRR, and the base class of DRRM's config."""

    paper_defaults: ClassVar[Mapping[str, Any]] = {**_COLD_START_DEFAULTS, "batch": 8}
    hidden_keys = ("retrieve",)

    recipe: keys.Recipe
    warm_start: keys.WarmStart
    history: keys.History = 5
    discount: keys.Discount = 0.5
    learning_rate: keys.LearningRate = 1e-3
    retrieve: keys.Retrieve  # recorded with the recipe, and never read: an actor ranks the whole catalogue


class DRRMConfig(DDPGConfig):
    """DRRM."""

    read: Annotated[
        Literal["learned", "short", "long", "global"],
        Field(default="learned", description="The memory's read: short, long, global, or learned by the mode network."),
    ]


class PairwiseConfig(NetworkConfig):
    """A next-item model with the BPR loss. DREAM needs no more than this."""

    search: keys.Search
    learning_rate: keys.LearningRate = 1e-2


class BPRConfig(PairwiseConfig):
    """BPR and FPMC, which read at most one event of the history."""

    hidden_keys = ("history",)


class RUMConfig(PairwiseConfig):
    """RUM."""

    level: Annotated[
        Literal["item", "feature"], Field(default="item", description="What the memory's slots hold: item or feature.")
    ]
