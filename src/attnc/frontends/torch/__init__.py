"""PyTorch: its functions under their own signatures, and attention as an operator."""
