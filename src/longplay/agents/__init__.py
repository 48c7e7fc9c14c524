"""Agents turn states into lists."""
