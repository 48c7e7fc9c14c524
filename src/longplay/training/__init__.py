"""From a log to a model and its report."""
