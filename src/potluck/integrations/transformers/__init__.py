"""Hugging Face's Trainer on Potluck's devices and pools."""
