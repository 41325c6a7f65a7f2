"""The intermediate representation: one node type for two levels.

Tile IR computes on tiles with named axes and says nothing of how they are laid out. Lane IR
computes on scalars and short vectors, and addresses memory in bytes. `verify.py` lists the
operations of each level with their meaning.
"""
