"""Attention, written once, in tile IR. Nothing here knows a target."""
