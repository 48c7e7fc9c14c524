"""The trained recommender, whose interface uses external ids and tables."""
