"""Simulated users, on whom agents are evaluated."""
