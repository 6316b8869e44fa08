"""Tell two spirals apart with Keras. The strategy is for one machine's devices, and the callback for a pool."""

import keras
from spirals import spirals

import potluck.keras

strategy = potluck.keras.strategy()
keras.utils.set_random_seed(0)
x, y = spirals()
with strategy.scope():
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(64, "tanh"), keras.layers.Dense(2, "softmax")])
    model.compile(keras.optimizers.AdamW(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
pool = potluck.keras.PoolCallback()
model.fit(x, y, batch_size=64, epochs=12, callbacks=[pool], verbose=0)
loss, accuracy = model.evaluate(x, y, verbose=0)
if pool.is_main:
    print(f"loss={loss:.6f} accuracy={accuracy:.4f}")
