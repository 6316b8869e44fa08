"""Local sync: each rank steps on its own share, and the ranks merge their changes of weight while they go on."""
