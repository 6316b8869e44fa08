"""`potluck plan`: whether a model fits some hardware, how, and how fast."""
