"""Background tasks: learning, canaries, erasure and statistics."""
