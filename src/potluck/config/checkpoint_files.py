"""The files in a checkpoint's folder. The launcher, which has no torch, knows a checkpoint by them."""

MANIFEST, STATE, TENSORS = "manifest.json", "state.json", "tensors.safetensors"
