"""Runs graphport's batches on a Dask cluster."""
