"""Collectives, and the pool's transport. It knows nothing of models."""
