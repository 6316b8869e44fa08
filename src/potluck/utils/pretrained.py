"""Which of a model's weights the script has read from a pretrained model's files, and so will have again."""

import contextlib
from typing import Any

from torch import Tensor, nn

from potluck.utils.blocks import find_blocks
from potluck.utils.compat import transformers_compat
from potluck.utils.plain_model import plain_key
from potluck.utils.quantized import is_quantized


def pretrained_weights(model: nn.Module) -> dict[str, Tensor]:
    """By key. When in doubt a weight is not among them: a new head is random, even if it is frozen."""
    found = {id(parameter) for parameter in model.parameters() if is_quantized(parameter)}
    for part in model.modules():
        if hasattr(type(part), "main_input_name") and vars(part).get("name_or_path"):
            loaded = [p for layer in (*find_blocks(part).values(), *_tables_of(part)) for p in layer.parameters()]
            found.update(id(parameter) for parameter in loaded if transformers_compat.was_loaded(parameter))
    return {plain_key(key): p for key, p in model.named_parameters(remove_duplicate=False) if id(p) in found}


def _tables_of(model: Any) -> list[nn.Module]:
    """The input and output embeddings, unless the script has added tokens, whose rows are random."""
    with contextlib.suppress(OSError, ValueError, NotImplementedError, AttributeError):
        saved = type(model.config).from_pretrained(model.name_or_path, local_files_only=True)
        if saved.vocab_size == model.config.vocab_size:
            # Another task's files may have no output layer.
            head = model.get_output_embeddings() if type(model).__name__ in (saved.architectures or ()) else None
            return [table for table in (model.get_input_embeddings(), head) if table is not None]
    return []
