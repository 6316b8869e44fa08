"""How much memory and time a training step needs, from a trace on fake tensors."""
