"""Accelerate's interface, with Accelerate's meanings, on Potluck's parts. It does not need Accelerate installed."""
