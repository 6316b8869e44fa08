"""`potluck check`: runs a few steps on one device and on several, and names the first difference."""
