"""DRN, a deep reinforcement learning framework for news recommendation (Zheng et al., 2018).

This package has its features, user activeness and network. Its learner is in `rankers` and its exploration is in
`online`, because IDQN shares both.

| In the paper                                          | In `longplay.agents`                                  |
|-------------------------------------------------------|-------------------------------------------------------|
| Push, feedback, minor update, major update (sec. 4.1) | `online.loop.OnlineLearningLoop`                      |
| News, user, user-news and context features (sec. 4.2) | `drn.features`                                        |
| Dueling network (sec. 4.3)                            | `drn.network.DuelingNetwork`                          |
| Q as immediate plus future reward (equation 1)        | `rankers.ranker.Reranker.compute_q_values`            |
| Double DQN target (equation 2)                        | `rankers.double_dqn.compute_double_dqn_target`        |
| Hazard function, survival function (equations 3 to 5) | `drn.activeness.compute_survival_probability`         |
| User activeness (sec. 4.4)                            | `drn.activeness.compute_activeness`                   |
| Total reward (equation 6)                             | `rankers.transitions.build_ranker_transitions`        |
| Dueling bandit gradient descent (equations 7 and 8)   | `online.exploration.create_dbgd_explorer`,            |
|                                                       | `online.exploration.apply_dbgd_update`                |
| Probabilistic interleave (sec. 4.5)                   | `online.exploration.create_interleaving_strategy`     |
| Experience replay (sec. 4.1)                          | `rankers.replay_learner.ReplayLearner`                |
| The epsilon-greedy baseline                           | `online.exploration.create_epsilon_greedy_strategy`   |
| The UCB baseline, LinUCB                              | `rankers.linucb`                                      |
"""
