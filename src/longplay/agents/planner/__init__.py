"""The planner: retrieval, a value function and simulated rollouts."""
