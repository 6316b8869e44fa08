"""`potluck doctor`: collects a machine's facts, and reports what the rules make of them."""
