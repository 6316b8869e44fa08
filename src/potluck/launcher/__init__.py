"""Starts and watches the processes of a run. Nothing here imports torch."""
