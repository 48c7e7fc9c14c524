"""Training and evaluation of agents in simulated worlds and on public datasets."""
