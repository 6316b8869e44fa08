"""The transport between machines that can only dial out. It knows nothing of models."""
