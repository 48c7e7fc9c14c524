"""Resources, progress, time budgets, checkpoints and clusters."""
