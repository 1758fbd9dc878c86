"""Model files and their migration."""
