"""DORL, and the model-based and offline RL baselines."""
