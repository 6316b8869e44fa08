"""Other libraries' training loops, and notebooks, on Potluck's devices and pools."""
