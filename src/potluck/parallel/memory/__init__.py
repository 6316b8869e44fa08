"""Ways to need less memory, under any strategy."""
