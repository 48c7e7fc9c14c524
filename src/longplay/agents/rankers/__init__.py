"""Agents that score a request's candidates with one network: DRN, IDQN and their baselines."""
