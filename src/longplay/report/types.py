"""The structure of report.json, which docs/reference/models.md describes for users.

A key is optional if only some runs produce it, or if reports of an earlier format version lack it.
"""

from typing import Any, Literal, NotRequired, TypedDict

type ComparisonLabel = Literal["better", "worse", "inconclusive"]
type EstimationLevel = Literal["step", "list", "visit"]


class Interval(TypedDict):
    """An estimate with its confidence interval, at 95% unless stated. An unknown bound is None."""

    mean: float
    low: float | None
    high: float | None


class TimeSpan(TypedDict):
    """The period that a log covers. `start` and `end` are in ISO 8601."""

    start: str
    end: str
    days: float


class Capability(TypedDict):
    """Whether a log supports an analysis and, if it does not, the reason."""

    supported: bool
    reason: str | None


class LogSummary(TypedDict):
    """The result of `Log.summary`."""

    events: int
    users: int
    items: int
    columns: dict[str, str | list[str]]  # by role
    kept: int
    dropped: dict[str, int]  # row counts, by reason
    visits: int
    skip_share: float
    mean_reward: float
    time: TimeSpan | None
    catalogue: int
    tags: int
    features: dict[str, list[str]]  # column names under "item", "user" and "context"
    rows: NotRequired[Literal["chosen", "shown"]]
    supports: NotRequired[dict[str, Capability]]
    notes: list[str]


class PredictionMetrics(TypedDict, total=False):
    """Accuracy on held-out rows: log loss and AUC for binary outcomes, otherwise squared error. Empty without rows."""

    rows: int
    log_loss: float
    constant_log_loss: float
    auc: float | None
    auc_within: str  # "page" or "user"
    pooled_auc: float | None
    squared_error: float
    constant_squared_error: float
    calibration_error: float


class PermutationCheck(TypedDict):
    """The likelihood gain with items permuted within time and context, and the logged items' excess over it."""

    item_gain_nats: Interval
    excess_nats: Interval
    passed: bool


class HeadMetrics(PredictionMetrics, total=False):
    """The held-out fit of the response, stay or return head, and its test for an effect of items."""

    items_matter: bool
    item_gain_nats: Interval
    permutation: PermutationCheck | None
    order_gain_nats: Interval  # response head only
    response_model: str  # response head only: the member that `order_gain_nats` tests
    step_cap: int | None  # stay head only
    within_days: float  # return head only
    pooling: str  # return head only
    carry_over: float  # return head only


class LiveTestSize(TypedDict):
    """The size of an A/B test that detects `lift` with 80% power."""

    lift: float
    users_per_arm: int
    days: int
    users_in_log: int


class VerdictSummary(TypedDict):
    """The result of comparing the planner with the myopic agent."""

    long_term: ComparisonLabel
    reason: str


class ResponseChannelReport(TypedDict):
    """The simulated lift through later responses, and how the planner's lists differ from the myopic agent's."""

    lift: Interval
    judges: NotRequired[dict[str, Interval]]  # the lift in each model
    steps: int
    repeat_rates: dict[str, float]  # by agent, the fraction of items that resemble one of the step before
    tag_shifts: dict[str, float]  # the change in a tag's share of the slots, largest first


class VerdictReport(VerdictSummary, total=False):
    """The verdict with its evidence. The keys from `horizon_days` to `judge` describe the lift through visits."""

    evidence: str | None
    lift: Interval
    responses: ResponseChannelReport
    horizon_days: float | None
    changes: dict[str, Interval]
    judges: dict[str, Interval]  # the lift in each model
    reward_per_visit: dict[str, float]  # by agent
    items_per_visit: dict[str, float]  # by agent
    visits_ratio: float
    judge: dict[str, HeadMetrics] | None  # the fit of the user model that the simulation ran in
    next_steps: list[str]
    live_test: LiveTestSize | None
    hidden_targeting: Interval  # at 99%
    cannot_rule_out: list[str]
    agent: str  # `evaluate` only
    in_training: VerdictSummary  # `evaluate` only


class LeaveRate(TypedDict):
    """The observed probability of leaving under the condition `when`."""

    when: int | str
    chance: Interval


class GroupEffect(TypedDict):
    """How the events of one item or tag differ from the other events, in probabilities of leaving and of a like."""

    name: str
    events: int
    leaving: Interval
    liking: Interval
    stands_out: bool  # significant after a Bonferroni correction
    bait: bool  # significantly more leaving, and significantly more likes


class LeavingReport(TypedDict):
    """The probability that a visit ends after a step, and the effects on it."""

    chance: float
    controls: NotRequired[list[str]]
    by_step: list[LeaveRate]
    by_response: list[LeaveRate]
    skip: Interval
    items: list[GroupEffect]
    tags: list[GroupEffect]
    repeat: NotRequired[Interval]
    by_repeats: NotRequired[list[LeaveRate]]


class ReturnEffect(TypedDict):
    """The change in the probability of returning, between two values of a property of visits."""

    name: str
    low: NotRequired[float]
    high: NotRequired[float]
    returning: Interval
    stands_out: bool  # significant after a Bonferroni correction


class ReturningReport(TypedDict):
    """The probability that another visit follows within `within_days`, and the effects on it."""

    within_days: float
    chance: float
    causes: list[ReturnEffect]


class SegmentMetrics(TypedDict):
    """Each system's NDCG on the likes of one segment of users or items."""

    users: int
    ndcg: dict[str, Interval]


class ListComparison(TypedDict):
    """Metrics of several systems' lists. `ranking`, `differences` and `lists` are by system and then by metric."""

    users_with_likes: int
    ranking: dict[str, dict[str, Interval]]
    differences: dict[str, dict[str, Interval]]  # the first system minus each other system
    lists: dict[str, dict[str, Interval]]
    segments: dict[str, SegmentMetrics]


class CalibrationBin(TypedDict):
    """The mean prediction and the mean outcome in one quantile bin of the predictions."""

    predicted: float
    observed: Interval


class PredictionReport(PredictionMetrics):
    """The first model's prediction metrics, and each model's value of `measure`."""

    measure: Literal["auc", "squared_error"]
    models: dict[str, Interval]
    differences: dict[str, Interval]  # the first model minus each other model
    calibration: list[CalibrationBin]


class PolicyEstimates(TypedDict):
    """A policy's overlap with the logging policy, and its estimated reward unless that is `declined`."""

    matched: int
    effective_sample: float
    mean_weight: float
    declined: str | None
    estimates: NotRequired[dict[str, Interval]]  # by estimator


class LevelEstimates(TypedDict, total=False):
    """Off-policy estimates of the reward per step, per list or per visit."""

    declined: str
    cases: int
    steps: int
    whole: bool  # whether the estimates cover complete episodes, and not only the first `steps`
    logged: Interval
    policies: dict[str, PolicyEstimates]
    differences: dict[str, Interval]  # the first policy minus each other policy


class OffPolicyReport(TypedDict, total=False):
    """Off-policy estimates at each level, or the reason that they were `declined`."""

    propensities: Literal["logged", "estimated"]
    events: int
    declined: str
    step: LevelEstimates
    list: LevelEstimates
    visit: LevelEstimates


class BaselineComparison(TypedDict):
    """The first system against one baseline."""

    result: ComparisonLabel
    evidence: str
    measure: str
    difference: Interval
    reason: str


class HeldOutReport(ListComparison):
    """The results on held-out events."""

    evidence: str
    events: int
    users: int
    k: int
    users_with_no_list: NotRequired[dict[str, int]]  # by external system
    dropped: NotRequired[dict[str, int]]  # row counts, by reason
    off_policy: NotRequired[OffPolicyReport]
    out_of_order: NotRequired[int]
    prediction: NotRequired[PredictionReport]
    comparisons: NotRequired[dict[str, BaselineComparison]]


class EvaluationReport(HeldOutReport):
    """The result of `Model.evaluate`."""

    longplay: str  # the package version
    chosen: str
    verdict: VerdictReport


class ResponseHeadReport(TypedDict):
    """The selected response head, and the weight of each of its scorers."""

    name: str
    weights: dict[str, float]
    beats_popularity: bool


class ValidationReport(TypedDict):
    """Each candidate head's value of `measure` on the validation split."""

    events: int
    measure: str
    models: dict[str, float]


class MethodReport(TypedDict, total=False):
    """Details of a method from the literature."""

    notes: list[str]
    trust_in_the_future: float  # the shrinkage factor of the Q-network's advantage


class IndexReport(TypedDict):
    """The recall of the approximate index at `probes`, measured on a sample of `users`."""

    probes: int
    recall: float
    users: int


class IncrementalTrainingReport(TypedDict):
    """The event count of the last full training run, and the count of `events` added since."""

    full_run_events: int
    events: int


class TrainingReport(TypedDict, total=False):
    """`Model.report`. Every key is optional, because training adds them in stages and evaluates models in between."""

    longplay: str  # the package version
    agent: str  # the requested agent, which may be "auto"
    chosen: str
    seed: int
    verdict: VerdictReport
    response_head: ResponseHeadReport
    validation: ValidationReport
    user_model: dict[str, HeadMetrics]  # under "response", "stay" and "return"
    repeats: Literal["allow", "forbid"]
    log: LogSummary
    settings: dict[str, Any]
    method: MethodReport
    index: IndexReport
    held_out: HeldOutReport | None
    leaving: LeavingReport
    returning: ReturningReport | None
    findings: dict[str, list[str]]  # sentences, by section
    carried_on: IncrementalTrainingReport
