"""In place of `accelerate.data_loader`."""

from potluck.integrations.accelerate.absent import lookup_for
from potluck.integrations.accelerate.helpers import prepare_data_loader
from potluck.integrations.accelerate.samplers import SeedableRandomSampler
from potluck.integrations.accelerate.skipping import skip_first_batches

__all__ = ["SeedableRandomSampler", "prepare_data_loader", "skip_first_batches"]
__getattr__ = lookup_for(__name__)
