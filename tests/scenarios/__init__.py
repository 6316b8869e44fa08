"""Training scripts as functions of the Run class. One launch runs them all, since starting torch takes seconds."""
