"""The online loop of DRN (section 4.1), which IDQN and their baselines share."""

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.agents.online.exploration import apply_dbgd_update, create_dbgd_explorer
from longplay.agents.online.exploratory_slates import (
    ONLINE_BATCH_SIZE,
    ExploratorySlates,
    build_exploratory_slates,
    get_ranker_config_class,
)
from longplay.agents.rankers.ranker import Reranker, RerankerWeights
from longplay.agents.rankers.replay_learner import ONLINE_REPLAY_CAPACITY, ReplayLearner
from longplay.agents.rankers.training_rows import (
    CANDIDATES_PER_ROW,
    append_candidates_to_context,
    assemble_ranker_rows,
    build_counter_timeline,
    build_ranker_rows,
    compute_counter_features,
    compute_counter_times,
    extract_row_features,
)
from longplay.arrays import Events
from longplay.scorers.base import TrainingData
from longplay.state.replay import replay_events, take_rows
from longplay.state.types import Catalogue, RequestTiming, State

OFFLINE_WEIGHT_HALF_LIFE = 2000  # the feedback events that halve the weight of the scorers that do not learn online
RECENT_ITEM_BUFFER_SIZE = 4096  # the latest events, from whose items a new row's other candidates are sampled


class OnlineLearningLoop:
    """DRN's four online steps: push, feedback, and the minor and major update (section 4.1).

    Args:
        agent: The agent after offline training.
        agent_name: Its registered name.
        data: The log on which it was trained, which initialises the replay buffer and the item counters.
        rng: The source of all sampling.

    Attributes:
        agent: The current agent, which feedback and updates replace.
        explorer_weights: The current explorer of dueling bandit gradient descent, or None with another strategy.
        explorer_reward_margin: That explorer's credited reward minus the agent's, in units of the reward scale.
        has_explorer_feedback: Whether any slot with non-zero credit has had feedback since that explorer was created.
    """

    def __init__(self, agent: Reranker, agent_name: str, data: TrainingData, rng: np.random.Generator) -> None:
        self.agent = agent
        self.agent_name = agent_name
        self.data = data
        self.rng = rng
        self.config = data.settings.build_config(get_ranker_config_class(agent_name))

        rows, _ = build_ranker_rows(data, self.config, agent.ranker.feature_extractor, rng, ONLINE_REPLAY_CAPACITY)
        self.learner = ReplayLearner(agent, self.config, data, rows, rng)
        self.recent_items = rows.candidates.items[-RECENT_ITEM_BUFFER_SIZE:, 0]

        self.item_timeline = build_counter_timeline(data, compute_counter_times(data))

        log_end_time = float(data.events.time.max())
        self.last_major_update_time = log_end_time
        self.requests_since_major_update = 0
        self._reset_explorer(log_end_time)

    def _reset_explorer(self, now: float) -> None:
        """Samples a new explorer around the current weights, and starts its comparison at the time `now`."""
        self.explorer_weights: RerankerWeights | None = None
        if self.config.exploration == "dbgd":
            seed = np.int32(self.rng.integers(2**31))
            self.explorer_weights = create_dbgd_explorer(self.agent.weights, seed)
        self.explorer_reward_margin = 0.0
        self.has_explorer_feedback = False
        self.last_minor_update_time = now

    def push_slates(
        self,
        catalogue: Catalogue,
        states: State,
        timings: RequestTiming,
        contexts: Int[np.ndarray, "requests fields"],
        allowed: Bool[np.ndarray, "requests items"],
        k: int,
    ) -> ExploratorySlates:
        """Runs the push step, which samples a slate of `k` items within `allowed` for each request.

        `states` are the users' states before the requests, which have `timings` and `contexts`. `catalogue` has the
        current item states.
        """
        requests = (states, timings, contexts, allowed)
        return build_exploratory_slates(
            self.agent,
            self.explorer_weights,
            self.agent_name,
            catalogue,
            self.data.settings,
            requests,
            k,
            self.rng,
        )

    def _sample_candidates(self, events: Events) -> Int[np.ndarray, "events candidates"]:
        """Returns each event's shown item, followed by a sample of `recent_items`."""
        candidate_count = CANDIDATES_PER_ROW[self.data.feedback_type]
        candidate_items = self.rng.choice(self.recent_items, (events.row_count, candidate_count))
        candidate_items[:, 0] = events.item
        return candidate_items

    def record_feedback(
        self,
        users: Int[np.ndarray, " users"],
        start_states: State,
        last_event_times: Float[np.ndarray, " users"],
        events: Events,
        explorer_credit: Float[np.ndarray, " events"],
    ) -> State:
        """Runs the feedback step, which adds `events` to the replay buffer, the counters and the explorer's margin.

        Args:
            users: An index for each user that is the same in every call.
            start_states: Each user's state before `events`.
            last_event_times: The time of each user's latest event before `events`, in seconds since 1970.
            events: The new events. `events.user` indexes the three arguments above.
            explorer_credit: The credit of each event's slot, or 0 if no pushed slate had its item.

        Returns:
            Each user's state after `events`.
        """
        feedback_data = self.data._replace(events=events)
        self.recent_items = np.append(self.recent_items, events.item)[-RECENT_ITEM_BUFFER_SIZE:]
        candidate_items = self._sample_candidates(events)
        end_states, observations = replay_events(
            feedback_data.catalogue,
            start_states,
            append_candidates_to_context(events, candidate_items),
            last_event_times=last_event_times,
            observer=extract_row_features,
            observer_parameters=self.agent.ranker.feature_extractor,
            batch_size=2 * ONLINE_BATCH_SIZE,
        )
        counter_times = np.full(events.row_count, np.inf)
        if feedback_data.has_timestamps:
            self.item_timeline = self.item_timeline.add_events(events.time, events.item, events.reward)
            counter_times = events.time
        counter_features = compute_counter_features(self.item_timeline, candidate_items, counter_times)
        rows = assemble_ranker_rows(feedback_data, observations, candidate_items, counter_features)
        rows = rows._replace(user=users[events.user])
        time_order = np.argsort(events.time, kind="stable")
        self.learner.append_rows(self.agent, take_rows(rows, time_order))

        retained_fraction = 0.5 ** (events.row_count / OFFLINE_WEIGHT_HALF_LIFE)
        self.agent = self.agent.decay_offline_weights(retained_fraction)
        self.requests_since_major_update += len(np.unique(events.user))
        self.explorer_reward_margin += float(explorer_credit @ feedback_data.scaled_rewards)
        if explorer_credit.any():
            self.has_explorer_feedback = True
        return end_states

    def _is_minor_update_due(self, now: float) -> bool:
        return self.has_explorer_feedback and now - self.last_minor_update_time >= 60 * self.config.minor_minutes

    def _is_major_update_due(self, now: float) -> bool:
        """Returns whether `major_minutes` or `major_requests` has been reached. A value of 0 disables either."""
        is_due_by_time = 0 < 60 * self.config.major_minutes <= now - self.last_major_update_time
        is_due_by_requests = 0 < self.config.major_requests <= self.requests_since_major_update
        return is_due_by_time or is_due_by_requests

    def _run_minor_update(self) -> None:
        """Runs DRN's minor update (section 4.1): one step towards the explorer if it earned more (equation 8)."""
        if self.explorer_weights is not None and self.explorer_reward_margin > 0:
            weights = apply_dbgd_update(self.agent.weights, self.explorer_weights)
            self.agent = self.agent.replace_weights(weights)

    def _run_major_update(self, now: float) -> None:
        """Runs DRN's major update (section 4.1): experience replay, with the double DQN target (equation 2)."""
        self.agent = self.learner.update_agent(self.agent, now)
        self.last_major_update_time = now
        self.requests_since_major_update = 0

    def run_due_updates(self, now: float) -> None:
        """Runs any minor and major update that is due at `now`, in seconds since 1970."""
        is_major_update_due = self._is_major_update_due(now)
        # A major update changes the weights that the explorer perturbs, so it also ends the explorer's comparison.
        if is_major_update_due or self._is_minor_update_due(now):
            self._run_minor_update()
            if is_major_update_due:
                self._run_major_update(now)
            self._reset_explorer(now)
