"""What a run shows: logged values, a progress bar and a closing table."""
