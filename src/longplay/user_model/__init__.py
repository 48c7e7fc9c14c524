"""Models of whether a user stays in a visit, and of when they return."""
