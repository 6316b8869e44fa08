"""Data for the small examples: points on two spirals, and which arm each is on."""

import numpy as np


def spirals(count=1003):
    generator = np.random.default_rng(0)
    turns, arms = generator.uniform(0.5, 5, count), generator.integers(2, size=count)
    points = np.stack([np.cos(turns), np.sin(turns)], 1) * (turns * (2 * arms - 1))[:, None]
    return points.astype("float32"), arms
