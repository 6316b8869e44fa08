"""`Run`, its step, its checkpoints and its reports."""
