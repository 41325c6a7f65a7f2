"""Tile IR to a GPU's lane IR: distribute over threads, plan shared memory, place barriers."""
