"""The limits of the exposure standards, and verdicts against them."""
