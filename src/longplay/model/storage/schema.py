"""The stored format of a model: the class behind each stored tag, and the attribute behind each stored field.

Tags and stored field names never change. To move or rename a class or an attribute, edit its `Record`; that needs no
migration. A file can instantiate only the classes in this table, which includes the `stored_classes` of each
registered algorithm.
"""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

from longplay.settings import ALGORITHMS


class Record(NamedTuple):
    """A stored class."""

    class_path: str  # "module:Class". The module is imported when a file holds the tag
    attributes: Mapping[str, str] = {}  # by stored field, where the two names differ

    def import_class(self) -> Any:
        return resolve_name(self.class_path)

    def get_attribute(self, stored_field: str) -> str:
        return self.attributes.get(stored_field, stored_field)

    def get_stored_field(self, attribute: str) -> str:
        return next((field for field, name in self.attributes.items() if name == attribute), attribute)


_BUILT_IN_RECORDS = {
    "Chooser": Record("longplay.agents.base:ConservativeAgent", {"member": "support_scorer_name"}),
    "Myopic": Record("longplay.agents.base:Myopic"),
    "SequentialMyopic": Record("longplay.agents.planner.myopic:SequentialMyopic"),
    "Lookahead": Record("longplay.agents.planner.lookahead:Lookahead"),
    "StateValueNetwork": Record("longplay.agents.planner.lookahead:StateValueNetwork"),
    "ResponsePlanner": Record(
        "longplay.agents.planner.response_planner:ResponsePlanner", {"ranks_by_dynamics": "ranks_by_response_model"}
    ),
    "Bandit": Record("longplay.agents.bandits:Bandit", {"bonus": "exploration_bonus", "no_repeat": "no_repeat_window"}),
    "Dueling": Record(
        "longplay.agents.drn.network:DuelingNetwork",
        {
            "state": "state_layer",
            "value": "value_stream",
            "action": "action_layer",
            "advantage": "advantage_stream",
            "query": "query_projection",
        },
    ),
    "Actor": Record("longplay.agents.drrm.actor:Actor", {"gains": "skip_connection_weights"}),
    "Preference": Record(
        "longplay.agents.drrm.actor:ActorScorer",
        {"factors": "factor_scorer", "vectors": "item_vectors", "bases": "item_biases", "slots": "memory_size"},
    ),
    "Average": Record("longplay.agents.drrm.memory:WeightedAverageReader", {"logits": "slot_logits"}),
    "Reads": Record(
        "longplay.agents.drrm.memory:MemoryReader", {"modes": "mode_network", "only": "mode_logit_offsets"}
    ),
    "StateStream": Record("longplay.agents.idqn:StateStream", {"dense": "dense_layers"}),
    "Tower": Record(
        "longplay.agents.idqn:Tower",
        {"request": "request_projection", "event": "event_projection", "candidate": "candidate_projection"},
    ),
    "Towers": Record(
        "longplay.agents.idqn:IDQNNetwork",
        {
            "positives": "positive_tower",
            "skips": "skip_tower",
            "joined": "advantage_stream",
            "query": "query_projection",
            "value": "value_stream",
            "time_order": "is_time_ordered",
        },
    ),
    "Index": Record(
        "longplay.agents.ann.index:ANNIndex",
        {
            "anchors": "anchor_items",
            "basis": "query_projection",
            "units": "retrieval_weight_scales",
            "scales": "quantisation_scales",
            "keys": "quantised_keys",
            "members": "key_items",
            "bounds": "cell_offsets",
            "centres": "centroids",
            "radii": "cell_radii",
            "size": "item_count",
            "since": "expiry_cutoff_time",
            "probes": "probe_count",
        },
    ),
    "Menu": Record(
        "longplay.agents.policy.networks:ActionSpace",
        {"actions": "action_by_item", "history": "history_length", "repeats": "allows_repeats"},
    ),
    "Network": Record(
        "longplay.agents.policy.networks:PolicyNetwork",
        {"value": "value_layer", "scores": "score_layer", "imitation": "imitation_layer"},
    ),
    "Neural": Record(
        "longplay.agents.policy.networks:NeuralPolicyAgent",
        {
            "net": "network",
            "menu": "action_space",
            "reserve": "fallback_scores",
            "ranking": "ranking_mode",
            "support": "support_threshold",
        },
    ),
    "Output": Record(
        "longplay.agents.policy.networks:ActionOutputLayer", {"own": "action_weights", "of_topics": "topic_weights"}
    ),
    "Table": Record("longplay.agents.policy.networks:ActionWeights"),
    "Pace": Record(
        "longplay.agents.planner.planner:VisitStatistics", {"seconds": "step_seconds", "items": "mean_item_count"}
    ),
    "Planner": Record(
        "longplay.agents.planner.planner:Planner",
        {
            "behaviour": "engagement_model",
            "value": "value_function",
            "pace": "visit_statistics",
            "candidates": "candidate_count",
            "page": "is_page",
            "repeats": "allows_repeats",
        },
    ),
    "FactorisationMachine": Record(
        "longplay.agents.rankers.baselines:FactorisationMachine",
        {"request": "request_factors", "action": "action_factors"},
    ),
    "Linear": Record(
        "longplay.agents.rankers.baselines:LinearNetwork", {"request": "request_layer", "action": "action_layer"}
    ),
    "WideAndDeep": Record(
        "longplay.agents.rankers.baselines:WideAndDeep", {"request": "request_layer", "action": "action_layer"}
    ),
    "Lens": Record("longplay.agents.rankers.inputs:InputEncoder"),
    "Sight": Record(
        "longplay.agents.rankers.inputs:FeatureExtractor",
        {
            "born": "item_release_minutes",
            "history": "history_length",
            "timed": "has_timestamps",
            "responses": "has_explicit_feedback",
            "skips": "has_skip_features",
            "time_order": "is_time_ordered",
            "lifetime": "has_lifetime_features",
        },
    ),
    "Bound": Record("longplay.agents.rankers.linucb:ConfidenceWidth", {"root": "covariance_cholesky"}),
    "Future": Record(
        "longplay.agents.rankers.ranker:LongTermValue",
        {"net": "network", "level": "offset", "unit": "scale", "trust": "shrinkage", "effects": "item_advantages"},
    ),
    "Net": Record("longplay.agents.rankers.ranker:RankerNetwork"),
    "Ranker": Record(
        "longplay.agents.rankers.ranker:Ranker",
        {
            "net": "network",
            "sight": "feature_extractor",
            "lens": "input_encoder",
            "pulse": "counter_snapshot",
            "guide": "retriever",
            "candidates": "candidate_count",
        },
    ),
    "Reranker": Record(
        "longplay.agents.rankers.ranker:Reranker", {"future": "long_term_value", "warm": "is_warm_started"}
    ),
    "Value": Record("longplay.agents.planner.value:ValueFunction", {"net": "network", "steps": "mean_visit_length"}),
    "Events": Record("longplay.arrays:Events", {"opens": "is_visit_start", "joins": "is_same_page"}),
    "Field": Record("longplay.arrays:FeatureField", {"size": "cardinality", "ordered": "is_ordered"}),
    "ItemText": Record("longplay.arrays:ItemText", {"words": "word_codes", "vectors": "embeddings"}),
    "Placing": Record(
        "longplay.arrays:Impressions",
        {"request": "request_index", "slot": "position", "chance": "propensity", "marginal": "is_marginal"},
    ),
    "Pulse": Record("longplay.state.item_states:ItemCounterSnapshot"),
    "ItemStates": Record("longplay.state.item_states:ItemStates"),
    "Rules": Record(
        "longplay.state.eligibility:EligibilityRules",
        {
            "repeats": "allows_repeats",
            "rest": "cooldown_seconds",
            "liked_above": "like_threshold",
            "available": "availability_periods",
        },
    ),
    "Bins": Record("longplay.logs.features.encoders:BinEncoder", {"clock": "timestamp_format"}),
    "Categories": Record("longplay.logs.features.encoders:CategoricalEncoder", {"values": "vocabulary"}),
    "Ids": Record("longplay.logs.ids:Vocabulary", {"ascending": "is_sorted"}),
    "Labels": Record("longplay.logs.ids:CategoricalColumn", {"values": "vocabulary"}),
    "Account": Record(
        "longplay.logs.log:IngestionStats",
        {
            "rows": "row_count",
            "users": "user_count",
            "items": "item_count",
            "dropped": "dropped_counts",
            "item_features": "item_feature_names",
            "user_features": "user_feature_names",
        },
    ),
    "Log": Record(
        "longplay.logs.log:Log",
        {
            "end": "end_time",
            "available": "availability_windows",
            "reading": "parser_state",
            "account": "ingestion_stats",
            "placing": "impressions",
            "text": "item_text",
            "titles": "item_titles",
            "appended": "is_appended",
        },
    ),
    "Reading": Record(
        "longplay.logs.log:ParserState",
        {
            "rewards": "reward_rule",
            "clock": "timestamp_format",
            "context": "context_encoders",
            "position": "position_encoder",
            "first": "first_event_labels",
            "last": "last_event_labels",
            "values": "context_values",
            "item_features": "item_encoders",
            "user_features": "user_encoders",
        },
    ),
    "Lengths": Record("longplay.logs.parsing.rewards:ItemDurations"),
    "Rewards": Record(
        "longplay.logs.parsing.rewards:RewardRule",
        {
            "columns": "column_weights",
            "event": "event_column",
            "types": "type_weights",
            "blank": "missing_value",
            "rating": "rating_column",
            "liked_from": "min_liked_rating",
            "unrated": "unrated_value",
            "duration": "duration_column",
            "lengths": "item_durations",
            "capped": "is_watch_ratio",
            "quantity": "quantity_column",
            "merges": "has_response_rows",
            "views_are_impressions": "is_view_impression",
            "chosen": "is_implicit",
        },
    ),
    "Topics": Record(
        "longplay.logs.features.text:TopicEncoder",
        {"centres": "centroids", "mean": "mean_vector", "rarity": "idf_weights"},
    ),
    "Clock": Record("longplay.logs.parsing.timestamps:TimestampFormat", {"first": "date_order"}),
    "DeepFM": Record("longplay.nets.deepfm:DeepFM", {"deep": "deep_network"}),
    "Attention": Record(
        "longplay.nets.encoders:SelfAttentionEncoder", {"projections": "projection_layer", "out": "output_layer"}
    ),
    "GRU": Record(
        "longplay.nets.encoders:GRU", {"inputs": "input_layer", "recurrent": "recurrent_layer", "out": "output_layer"}
    ),
    "LSTM": Record("longplay.nets.encoders:LSTM", {"inputs": "input_layer", "recurrent": "recurrent_layer"}),
    "Memory": Record(
        "longplay.nets.encoders:MemoryEncoder", {"keys": "key_layer", "writes": "write_layer", "out": "output_layer"}
    ),
    "Dense": Record("longplay.nets.layers:Dense"),
    "MLP": Record("longplay.nets.layers:MLP"),
    "Standardiser": Record("longplay.nets.layers:Standardiser", {"low": "minimum", "high": "maximum"}),
    "Content": Record(
        "longplay.scorers.content:ContentScorer",
        {"profile": "empty_profile", "decay": "recency_decay", "vectors": "text_embeddings"},
    ),
    "Codes": Record("longplay.scorers.deepfm:DeepFMFeatureCodes", {"users": "user_codes", "items": "item_codes"}),
    "Ensemble": Record("longplay.scorers.deepfm:DeepFMScorer", {"signal": "feedback_type"}),
    "Factors": Record(
        "longplay.scorers.als:MatrixFactorisationScorer",
        {
            "vectors": "item_factors",
            "bases": "item_biases",
            "prior": "regularization_matrix",
            "decay": "recency_decay",
            "signal": "feedback_type",
        },
    ),
    "Features": Record(
        "longplay.scorers.feature_based:FeatureBasedScorer", {"towers": "user_towers", "scaler": "standardiser"}
    ),
    "Head": Record(
        "longplay.scorers.ensemble:ScorerEnsemble", {"levels": "mean_reward_by_outcome", "signal": "feedback_type"}
    ),
    "RankingInputs": Record("longplay.scorers.ranking_network:RankingInputs"),
    "RankingNetwork": Record("longplay.scorers.ranking_network:RankingNetwork"),
    "Neighbours": Record(
        "longplay.scorers.item_neighbours:ItemNeighbourScorer", {"items": "neighbour_items", "decay": "recency_decay"}
    ),
    "Chain": Record(
        "longplay.scorers.pairwise:FPMCTransitionTerm",
        {"last": "previous_item_factors", "following": "next_item_factors"},
    ),
    "FeatureMemory": Record(
        "longplay.scorers.pairwise:RUMFeatureMemory", {"keys": "key_layer", "writes": "write_layer"}
    ),
    "ItemMemory": Record("longplay.scorers.pairwise:RUMItemMemory"),
    "Pairwise": Record("longplay.scorers.pairwise:PairwiseScorer", {"tables": "network", "slots": "history_length"}),
    "Recurrent": Record("longplay.scorers.pairwise:DREAMRecurrentTerm"),
    "Tables": Record(
        "longplay.scorers.pairwise:PairwiseNetwork",
        {"users": "user_factors", "items": "item_factors", "biases": "item_biases", "sequential": "sequential_term"},
    ),
    "Favourites": Record("longplay.scorers.popularity:RepeatItemScorer"),
    "LivePopularity": Record("longplay.scorers.popularity:LivePopularityScorer"),
    "Aftereffects": Record("longplay.scorers.aftereffects:AftereffectScorer"),
    "AftereffectParameters": Record("longplay.scorers.aftereffects:AftereffectParameters"),
    "Dynamics": Record("longplay.scorers.dynamics:DynamicsScorer"),
    "ResponseNetwork": Record("longplay.scorers.dynamics:ResponseNetwork"),
    "HistoryFeatures": Record("longplay.scorers.history_features:HistoryFeatures"),
    "ItemProfiles": Record("longplay.scorers.item_profiles:ItemProfiles"),
    "Exposure": Record("longplay.scorers.exposure:ExposureScorer"),
    "Forest": Record("longplay.nets.forest:Forest"),
    "RankingFeatures": Record("longplay.scorers.ranking_features:RankingFeatures"),
    "Trees": Record("longplay.scorers.trees:TreeScorer"),
    "Popularity": Record("longplay.scorers.popularity:PopularityScorer"),
    "Reader": Record(
        "longplay.scorers.sequence:SequenceQueryEncoder", {"responses": "response_embeddings", "gain": "output_gain"}
    ),
    "Sequence": Record(
        "longplay.scorers.sequence:SequenceScorer",
        {
            "vectors": "item_embeddings",
            "bases": "item_biases",
            "reader": "query_encoder",
            "likes_alone": "is_likes_only",
        },
    ),
    "Settings": Record("longplay.settings.training:Settings"),
    "Catalogue": Record(
        "longplay.state.types:Catalogue",
        {
            "likeness_codes": "similarity_codes",
            "likeness_slack": "similarity_tolerance",
            "liked_above": "like_threshold",
            "window": "window_size",
            "listed": "listed_row_count",
        },
    ),
    "State": Record(
        "longplay.state.types:State",
        {
            "visits": "visit_count",
            "reward": "total_reward",
            "time_away": "absence_totals",
            "activity": "decayed_counts",
            "tallies": "condition_counts",
            "situation": "last_event_conditions",
            "minute": "epoch_minute",
        },
    ),
    "Aversions": Record(
        "longplay.user_model.item_effects:ItemLeaveEffects",
        {
            "own": "item_effects",
            "doubt": "posterior_variances",
            "by_tag": "tag_effects_by_group",
            "segments": "user_segments",
        },
    ),
    "ReturnHead": Record(
        "longplay.user_model.return_time:ReturnHead",
        {
            "appeal": "item_return_effects",
            "of_repeats": "repeat_weights",
            "of_like": "like_weight",
            "pooling": "pooling_weights",
            "scaler": "history_scaler",
            "weights": "history_weights",
            "shape": "weibull_shape",
            "trust": "item_effect_gate",
        },
    ),
    "Behaviour": Record(
        "longplay.user_model.engagement:EngagementModel", {"stay": "stay_head", "comeback": "return_head"}
    ),
    "StayHead": Record(
        "longplay.user_model.stay:StayHead",
        {
            "aversions": "item_leave_effects",
            "lines": "linear_models",
            "nets": "residual_networks",
            "trust": "item_effect_gate",
        },
    ),
    "StayLine": Record(
        "longplay.user_model.stay:StayLinearModel",
        {
            "steps": "step_intercepts",
            "of_like": "like_weight",
            "of_history": "history_weights",
            "of_pair": "pair_weights",
        },
    ),
    "StayNet": Record(
        "longplay.user_model.stay:StayResidualNetwork",
        {
            "bend": "calibration_network",
            "history": "history_layer",
            "pair": "pair_layer",
            "combine": "interaction_network",
        },
    ),
}


def _collect_records() -> dict[str, Record]:
    records = dict(_BUILT_IN_RECORDS)
    for spec in ALGORITHMS.values():
        for tag, class_path in spec.stored_classes.items():
            if records.setdefault(tag, Record(class_path)).class_path != class_path:
                raise ValueError(f"The stored tag {tag!r} of {spec.name} is in use. Choose another in stored_classes.")
    return records


RECORDS = _collect_records()
TAGS = {record.class_path: tag for tag, record in RECORDS.items()}
