"""The HTTP API: routes, authentication, request batching and the dashboard."""
