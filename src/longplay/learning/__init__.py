"""Likelihoods, losses, returns, confidence intervals, and two fitting methods: random effects and gradient descent."""
