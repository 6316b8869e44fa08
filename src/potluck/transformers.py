"""Hugging Face's Trainer on Potluck's devices and pools: import `Trainer` from here, and change nothing else."""

from potluck.utils.optional import require

for _module in ("transformers", "accelerate"):
    require(_module, __name__, "transformers accelerate")

from potluck.integrations.transformers.trainer import Seq2SeqTrainer, Trainer  # noqa: E402

__all__ = ["Seq2SeqTrainer", "Trainer"]
