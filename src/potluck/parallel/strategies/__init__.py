"""Ways to spread one model over the ranks."""
