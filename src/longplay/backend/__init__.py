"""JAX compilation and devices."""
