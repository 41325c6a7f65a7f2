"""Lower a kernel for two teams: one fetches the products' operands, and the other computes.

Both follow the same tile IR, so they agree on every trip and branch without speaking of it.
"""
