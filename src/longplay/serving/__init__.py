"""The `serve` command: the HTTP API, its event store and the maintenance worker."""
