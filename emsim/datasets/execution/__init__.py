"""Dask, job queues and forecasts."""
