"""The fit functions of the agents."""
