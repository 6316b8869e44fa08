"""The training script behind `potluck demo`."""
