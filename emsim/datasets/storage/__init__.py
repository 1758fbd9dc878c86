"""Shards, the dataset file and its reader."""
