"""Keras, on its TensorFlow and torch backends. Only a pool needs torch, so nothing here imports it at once."""
