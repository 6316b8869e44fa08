"""Checkpoints: what they hold, how they lie on disk, and when they are taken."""
