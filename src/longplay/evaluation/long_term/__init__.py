"""The analysis of leaving and returning, the simulated lift and the verdict."""
