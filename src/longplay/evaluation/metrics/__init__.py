"""Ranking, prediction and visit metrics."""
