"""Uses of Keras: `with_keras.py TASK`. Each task checks itself, since tests keep TensorFlow out of their process."""

import contextlib
import os
import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import potluck.keras

draw = np.random.default_rng(0)
WORDS, X = draw.integers(3000, size=(67, 1)), draw.normal(size=(67, 4)).astype("float32")
Y = X[:, :2] - X[:, 2:]


def network(optimizer, *middle, loss="mse"):
    keras.utils.set_random_seed(0)
    words, x = keras.Input([1], dtype="int64"), keras.Input([4])
    hidden = keras.layers.Dense(8, kernel_regularizer="l2")(x) + keras.layers.Embedding(3000, 8)(words)[:, 0]
    for layer in middle:
        hidden = layer(hidden)
    model = keras.Model([words, x], keras.layers.Dense(2)(keras.activations.tanh(hidden)))
    model.compile(optimizer, loss, metrics=["mae"])
    return model


def assert_alike(actual, expected):
    for one, other in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=2e-6, rtol=1e-5)


def logical_devices():
    """The last batch has 3 samples, so one of the 4 devices gets none."""
    import tensorflow as tf

    strategy = potluck.keras.strategy()
    print(len(tf.config.list_logical_devices("CPU")), "devices,", strategy.num_replicas_in_sync, "replicas")

    def fitted(scope, loss="mse", **clipping):
        with scope:
            model = network(keras.optimizers.SGD(0.05, 0.5, **clipping), loss=loss)
        history = model.fit([WORDS, X], Y, 16, 2, 0, [potluck.keras.PoolCallback()], shuffle=False).history
        return model.get_weights(), history["mae"], history["loss"] if loss == "mse" else []

    for options in ({"global_clipnorm": 0.5}, {"loss": keras.losses.MeanAbsoluteError("sum")}):
        assert_alike(fitted(strategy.scope(), **options), fitted(contextlib.nullcontext(), **options))

    def custom_loop(strategy, wrap):
        with strategy.scope():
            weights, optimizer = keras.Variable(np.ones((4, 2), "float32")), keras.optimizers.SGD(0.1)
            optimizer.build([weights])

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = keras.losses.MeanSquaredError()(y, x @ weights)
            optimizer.apply(tape.gradient(loss, [weights]), [weights])

        step = wrap(step)
        for batch in strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices((X, Y)).batch(31)):
            strategy.run(step, batch)
        return weights.numpy()

    for wrap in (tf.function, lambda step: step):
        assert_alike(custom_loop(strategy, wrap), custom_loop(tf.distribute.get_strategy(), wrap))

    assert potluck.keras.set_precision("bf16") == "bf16"
    assert keras.layers.Dense(1).compute_dtype == "bfloat16"
    assert potluck.keras.set_precision("fp16") != "fp16"
    assert keras.layers.Dense(1).compute_dtype != "float16"


class Watch(keras.callbacks.Callback):
    """Stands before the pool's callback."""

    def __init__(self):
        super().__init__()
        self.epochs = []

    def on_train_batch_end(self, batch, logs=None):
        from support import churn

        if (step := int(self.model.optimizer.iterations.numpy())) != getattr(self, "step", None) and logs:
            self.step = step
            churn.after_step(step)

    def on_epoch_end(self, epoch, logs=None):
        self.epochs.append((dict(logs), self.model.get_weights()))
        if os.environ["RANK"] == "0":
            assert self.model.evaluate([WORDS, X], Y, 17, 0)[1] == pytest.approx(logs["val_mae"], abs=1e-5)


def an_earlier_fit():
    """Its model is built only by the first batch, and must come back when a pool starts the script again."""
    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.3), "mse")
    model.fit(X, Y, 17, 5, 0, [potluck.keras.PoolCallback()])
    assert model.evaluate(X, Y, verbose=0) < 0.1


def pool():
    an_earlier_fit()
    model, watch = network(keras.optimizers.Adam(0.03), keras.layers.BatchNormalization(momentum=0.5)), Watch()
    # Rank 0's weights must win.
    model.set_weights([weight + int(os.environ["RANK"]) for weight in model.get_weights()])
    callbacks = [watch, potluck.keras.PoolCallback()]
    model.fit([WORDS, X], Y, 17, 10, 0, callbacks, validation_data=([WORDS, X], Y))
    Path(f"rank{os.environ['RANK']}.pickle").write_bytes(pickle.dumps(watch.epochs))
    if keras.backend.backend() == "torch":
        assert getattr(model, "ddp_model", None) is None
        assert keras.src.backend.common.global_state.get_global_attribute("torch_device") is not None
        with pytest.raises(potluck.PotluckError, match="KERAS_BACKEND=tensorflow, or pass"):
            potluck.keras.strategy()


def too_late():
    keras.ops.ones(1)
    potluck.keras.strategy(virtual=2)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
