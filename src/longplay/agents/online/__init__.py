"""Online learning and exploration, for the rankers while they serve."""
