"""Devices, and the precision that each can run."""
