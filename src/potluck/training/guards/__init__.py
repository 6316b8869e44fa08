"""Checks that tell the user when a script's result is not that of one device. They only ever print a note."""
