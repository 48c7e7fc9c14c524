"""The registry of every agent and scorer. docs/how-to/add-an-algorithm.md shows how to add one.

It lies below `logs`, `scorers` and `model` because each derives something from it: the `--set` keys, the candidate
scorers and the stored classes. It imports none of the algorithms' code.
"""

from collections.abc import Mapping
from math import inf
from typing import Any

from longplay.errors import InputError
from longplay.settings import algorithms as configs
from longplay.settings.spec import AlgorithmConfig, AlgorithmSpec, MemoryEstimate, ScorerTraits

# Search spaces hold the keys that affect a ranking or a prediction. A discount or a bonus acts beyond the next
# response, which held-out events cannot evaluate, so none is here.
_WIDTH = {"width": (16, 32, 64, 128, 256)}
_EFFORT = {"effort": (0.5, 1, 2)}
_HISTORY = {"history": "1..16"}
_LEARNING_RATE = {"learning_rate": "1e-4..3e-2"}
_SELECTION_SPACE = {**_WIDTH, **_EFFORT, "also": ("", "windows", "towers", "memory")}
_DEEPFM_SPACE = {**_EFFORT, "negatives": (0, 1, 2, 4)}
_POLICY_SPACE = {
    **_DEEPFM_SPACE,
    **_HISTORY,
    **_LEARNING_RATE,
    "encoder": ("mean", "gru", "lstm", "attention", "memory"),
    "personal": (True, False),
}
_RIDGE_SPACE = {**_WIDTH, **_EFFORT, "weight_decay": "0.01..10"}
_NETWORK_SPACE = {**_RIDGE_SPACE, **_LEARNING_RATE, "batch": (8, 64, 128, 256, 512)}
_HISTORY_NETWORK_SPACE = {**_NETWORK_SPACE, **_HISTORY}

_NO_EMBEDDINGS = MemoryEstimate(embedding_copies=0)
_SELECTION_MEMORY = MemoryEstimate(item_matrix_copies=2)
_PLANNER_MEMORY = MemoryEstimate(item_matrix_copies=2, bytes_per_engagement_row=1300)
_PAIRWISE_MEMORY = MemoryEstimate(embedding_copies=4)  # with Adam's two moments and the best weights so far

_COLLABORATIVE_CONDITION = "longplay.scorers.fitters:is_collaborative_candidate"
_SEQUENCE_CONDITION = "longplay.scorers.fitters:is_sequence_candidate"


def _define_agent(name: str, config_class: type[AlgorithmConfig], fit: str, **fields: Any) -> AlgorithmSpec:
    return AlgorithmSpec(name, config_class, f"longplay.training.algorithms.{fit}", **fields)


def _define_scorer(
    name: str, config_class: type[AlgorithmConfig], fit: str, traits: ScorerTraits, **fields: Any
) -> AlgorithmSpec:
    return AlgorithmSpec(
        name, config_class, f"longplay.scorers.{fit}", scorer=traits, supports_incremental=True, **fields
    )


def _define_policy(
    name: str, config_class: type[AlgorithmConfig], fit: str, search_space: Mapping[str, Any]
) -> AlgorithmSpec:
    return _define_agent(name, config_class, fit, search_space=search_space, is_tuned_by_ranking=True, paper="DORL")


# In the order that `longplay settings` lists the agents.
_SPECS = (
    # Model selection and planning
    _define_agent(
        "auto",
        configs.PlannerConfig,
        "planner:fit_auto",
        memory=_PLANNER_MEMORY,
        supports_incremental=True,
        tuning_proxy="myopic",
        search_space=_SELECTION_SPACE,
    ),
    _define_agent(
        "planner",
        configs.PlannerConfig,
        "planner:fit_planner",
        memory=_PLANNER_MEMORY,
        supports_incremental=True,
        tuning_proxy="myopic",
        search_space=_SELECTION_SPACE,
    ),
    _define_agent(
        "myopic",
        configs.ModelSelectionConfig,
        "myopic:fit_myopic",
        memory=_SELECTION_MEMORY,
        search_space=_SELECTION_SPACE,
        supports_incremental=True,
    ),
    _define_agent(
        "blend",
        configs.ModelSelectionConfig,
        "myopic:fit_myopic",
        memory=_SELECTION_MEMORY,
        search_space=_SELECTION_SPACE,
        supports_incremental=True,
    ),
    # Scorers
    _define_scorer(
        "popularity",
        configs.ScorerConfig,
        "popularity:fit_popularity",
        ScorerTraits(priority=0, relative_cost=0, min_seconds=-inf, is_personalised=False),
        memory=_NO_EMBEDDINGS,
    ),
    _define_scorer(
        "recent",
        configs.ScorerConfig,
        "popularity:fit_recent_popularity",
        ScorerTraits(priority=30, relative_cost=0.5, min_seconds=0.5, is_personalised=False),
        memory=_NO_EMBEDDINGS,
    ),
    _define_scorer(
        "content",
        configs.ScorerConfig,
        "content:fit_content",
        ScorerTraits(
            candidate_condition="longplay.scorers.content:has_content",
            priority=40,
            relative_cost=1,
            min_seconds=1,
            seconds_per_million_events=0,
        ),
        memory=_NO_EMBEDDINGS,
    ),
    _define_scorer(
        "knn",
        configs.ScorerConfig,
        "item_neighbours:fit_knn",
        ScorerTraits(
            candidate_condition=_COLLABORATIVE_CONDITION,
            priority=20,
            relative_cost=2,
            min_seconds=0,
            seconds_per_million_events=1.5,
        ),
        memory=_NO_EMBEDDINGS,
    ),
    _define_scorer(
        "ease",
        configs.EASEConfig,
        "item_neighbours:fit_ease",
        ScorerTraits(
            candidate_condition=_COLLABORATIVE_CONDITION,
            priority=60,
            relative_cost=4,
            min_seconds=3,
            seconds_per_million_events=2,
        ),
        memory=MemoryEstimate(item_matrix_copies=2),
    ),
    _define_scorer(
        "mf",
        configs.EmbeddingConfig,
        "als:fit_als",
        ScorerTraits(
            candidate_condition=_COLLABORATIVE_CONDITION,
            priority=50,
            relative_cost=4,
            min_seconds=3,
            seconds_per_million_events=1,
        ),
        search_space=_WIDTH,
    ),
    _define_scorer(
        "gru",
        configs.EmbeddingConfig,
        "sequence_fit:fit_gru",
        ScorerTraits(candidate_condition=_SEQUENCE_CONDITION, priority=80, reads_item_features=True),
        search_space={**_WIDTH, **_EFFORT},
    ),
    _define_scorer(
        "attention",
        configs.EmbeddingConfig,
        "sequence_fit:fit_attention",
        ScorerTraits(candidate_condition=_SEQUENCE_CONDITION, priority=70, reads_item_features=True),
        search_space={**_WIDTH, **_EFFORT},
    ),
    _define_scorer(
        "features",
        configs.ScorerConfig,
        "feature_based:fit_feature_based",
        ScorerTraits(
            candidate_condition="longplay.scorers.fitters:has_explicit_feedback",
            priority=10,
            relative_cost=12,
            min_seconds=0,
            seconds_per_million_events=2.5,
            reads_item_features=True,
        ),
        search_space=_EFFORT,
    ),
    _define_scorer(
        "trees",
        configs.ScorerConfig,
        "trees:fit_trees",
        ScorerTraits(
            candidate_condition="longplay.scorers.trees:is_tree_candidate",
            priority=15,
            relative_cost=12,
            reads_item_features=True,
        ),
        memory=_NO_EMBEDDINGS,
        search_space=_EFFORT,
    ),
    _define_scorer(
        "aftereffects",
        configs.ScorerConfig,
        "aftereffects_fit:fit_aftereffects",
        ScorerTraits(
            candidate_condition="longplay.scorers.aftereffects_fit:is_aftereffects_candidate",
            priority=16,
            relative_cost=6,
            reads_item_features=True,
        ),
        is_agent=False,
    ),
    _define_scorer(
        "dynamics",
        configs.ScorerConfig,
        "dynamics_fit:fit_dynamics",
        ScorerTraits(
            candidate_condition="longplay.scorers.response_model:is_response_model_candidate",
            priority=17,
            relative_cost=12,
            reads_item_features=True,
        ),
        is_agent=False,
    ),
    _define_scorer(
        "deepfm",
        configs.DeepFMConfig,
        "deepfm:fit_deepfm",
        ScorerTraits(
            candidate_condition="longplay.scorers.fitters:is_deepfm_candidate",
            priority=90,
            reads_item_features=True,
            is_slow_to_rank=True,
        ),
        is_agent=False,
    ),
    _define_scorer(
        "weighted deepfm",
        configs.DeepFMConfig,
        "deepfm:fit_weighted_deepfm",
        ScorerTraits(is_candidate=False, reads_item_features=True, is_slow_to_rank=True),
        is_agent=False,
    ),
    _define_scorer(
        "exposure",
        configs.ScorerConfig,
        "exposure:fit_exposure",
        ScorerTraits(is_candidate=False, relative_cost=0),
        is_agent=False,
    ),
    # DORL and its baselines
    _define_policy("dorl", configs.DORLConfig, "model_based:fit_dorl", _POLICY_SPACE),
    _define_policy("mopo", configs.MOPOConfig, "model_based:fit_mopo", _POLICY_SPACE),
    _define_policy("mbpo", configs.PolicyConfig, "model_based:fit_a2c", _POLICY_SPACE),
    _define_policy("ips", configs.PolicyConfig, "model_based:fit_ips", _POLICY_SPACE),
    _define_policy("a2c", configs.PolicyConfig, "model_based:fit_a2c", _POLICY_SPACE),
    _define_policy("ppo", configs.PolicyConfig, "model_based:fit_ppo", _POLICY_SPACE),
    _define_policy("dqn", configs.DQNConfig, "model_based:fit_dqn", _POLICY_SPACE),
    _define_policy("bcq", configs.BCQConfig, "offline_rl:fit_bcq", {**_POLICY_SPACE, "support": "0..1"}),
    _define_policy("cql", configs.CQLConfig, "offline_rl:fit_cql", {**_POLICY_SPACE, "conservatism": "0.01..10"}),
    _define_policy("crr", configs.PolicyConfig, "offline_rl:fit_crr", _POLICY_SPACE),
    _define_policy("sqn", configs.PolicyConfig, "offline_rl:fit_sqn", _POLICY_SPACE),
    _define_policy("greedy", configs.DeepFMConfig, "bandits:fit_greedy", _DEEPFM_SPACE),
    _define_policy("greedy-no-repeat", configs.NoRepeatConfig, "bandits:fit_greedy_no_repeat", _DEEPFM_SPACE),
    _define_policy("epsilon-greedy", configs.EpsilonGreedyConfig, "bandits:fit_epsilon_greedy", _DEEPFM_SPACE),
    _define_policy("ucb", configs.UCBConfig, "bandits:fit_ucb", _DEEPFM_SPACE),
    _define_policy("random", configs.DeepFMConfig, "bandits:fit_random", _DEEPFM_SPACE),
    # DRN, IDQN and their baselines
    _define_agent("drn", configs.DRNConfig, "rankers:fit_drn", search_space=_HISTORY_NETWORK_SPACE, paper="DRN"),
    _define_agent("idqn", configs.IDQNConfig, "rankers:fit_idqn", search_space=_HISTORY_NETWORK_SPACE, paper="IDQN"),
    _define_agent("lr", configs.LinearRankerConfig, "rankers:fit_lr", search_space=_NETWORK_SPACE, paper="DRN"),
    _define_agent("fm", configs.RankerConfig, "rankers:fit_fm", search_space=_HISTORY_NETWORK_SPACE, paper="DRN"),
    _define_agent(
        "wide-deep", configs.RankerConfig, "rankers:fit_wide_deep", search_space=_HISTORY_NETWORK_SPACE, paper="DRN"
    ),
    _define_agent("linucb", configs.LinUCBConfig, "rankers:fit_linucb", search_space=_RIDGE_SPACE, paper="DRN"),
    # DRRM and its baselines
    _define_agent("drrm", configs.DRRMConfig, "next_item:fit_drrm", search_space=_HISTORY_NETWORK_SPACE, paper="DRRM"),
    _define_agent("drr", configs.DDPGConfig, "next_item:fit_drr", search_space=_HISTORY_NETWORK_SPACE, paper="DRRM"),
    _define_agent(
        "bpr",
        configs.BPRConfig,
        "next_item:fit_bpr",
        memory=_PAIRWISE_MEMORY,
        search_space=_NETWORK_SPACE,
        paper="DRRM",
    ),
    _define_agent(
        "fpmc",
        configs.BPRConfig,
        "next_item:fit_fpmc",
        memory=_PAIRWISE_MEMORY,
        search_space=_NETWORK_SPACE,
        paper="DRRM",
    ),
    _define_agent(
        "dream",
        configs.PairwiseConfig,
        "next_item:fit_dream",
        memory=_PAIRWISE_MEMORY,
        search_space=_HISTORY_NETWORK_SPACE,
        paper="DRRM",
    ),
    _define_agent(
        "rum",
        configs.RUMConfig,
        "next_item:fit_rum",
        memory=_PAIRWISE_MEMORY,
        search_space=_HISTORY_NETWORK_SPACE,
        paper="DRRM",
    ),
)

ALGORITHMS: Mapping[str, AlgorithmSpec] = {spec.name: spec for spec in _SPECS}
AGENT_NAMES = tuple(spec.name for spec in _SPECS if spec.is_agent)


def validate_agent_name(name: str) -> None:
    """Raises `InputError` unless `name` is a registered agent."""
    if name not in AGENT_NAMES:
        raise InputError(f"Unknown agent {name!r}. Use one of: {', '.join(AGENT_NAMES)}.")


def get_agent_spec(name: str) -> AlgorithmSpec:
    """Returns the registration of the agent `name`, or raises `InputError` if there is none."""
    validate_agent_name(name)
    return ALGORITHMS[name]


def get_scorer_traits() -> dict[str, ScorerTraits]:
    """Returns the traits of every registered scorer by name, in ascending order of priority."""
    traits_by_name = {spec.name: spec.scorer for spec in _SPECS if spec.scorer}
    return dict(sorted(traits_by_name.items(), key=lambda entry: entry[1].priority))


def list_paper_agents(paper: str) -> list[str]:
    """Returns the names of the agent that `paper` proposes and of its baselines."""
    return [spec.name for spec in _SPECS if spec.paper == paper]
