"""Slates, predictions and explanations from a trained agent."""
