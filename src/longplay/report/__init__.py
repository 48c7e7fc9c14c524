"""The report: the types of its data, its sentences and its HTML page."""
