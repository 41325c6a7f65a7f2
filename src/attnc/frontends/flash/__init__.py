"""The interface of FlashAttention 2.8."""
