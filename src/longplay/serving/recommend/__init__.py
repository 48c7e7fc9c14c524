"""The request path of an API worker: cached models and user states, slates, and the request log."""
