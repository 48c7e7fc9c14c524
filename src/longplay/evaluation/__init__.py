"""Held-out metrics, off-policy estimates and the long-term verdict."""
