"""The event store: feedback, requests, users, items and models, on SQLite or PostgreSQL."""
