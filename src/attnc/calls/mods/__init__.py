"""From a user's mod to a formula, by running it once on stand-in values."""
