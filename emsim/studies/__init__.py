"""The five papers' analyses."""
