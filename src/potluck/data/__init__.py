"""Global batches, and each rank's share of them."""
