"""attnc as an attention back end of transformers."""
