"""Plans work, skips what is stored, and runs the rest on processes or Dask."""
