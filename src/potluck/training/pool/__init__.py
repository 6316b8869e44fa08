"""A pool whose members change while the script runs."""
