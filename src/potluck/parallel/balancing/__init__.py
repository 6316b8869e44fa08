"""Measures devices and the link while training, and derives the shares and the sync method from that."""
