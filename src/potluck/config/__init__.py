"""Settings, and this process's rank and environment."""
