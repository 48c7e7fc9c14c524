"""Public datasets: downloads, and their conversion to reward matrices."""
