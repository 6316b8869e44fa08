"""Keras and TensorFlow on virtual devices and in pools. Import it before TensorFlow's first operation."""

from potluck.utils.optional import require

require("keras", __name__, "keras tensorflow")

from potluck.integrations.keras.callback import PoolCallback  # noqa: E402
from potluck.integrations.keras.devices import set_precision, set_up, strategy  # noqa: E402

__all__ = ["PoolCallback", "set_precision", "strategy"]

set_up()
