"""Errors, logging, serialisation and other small shared code. It imports nothing else of Potluck."""
