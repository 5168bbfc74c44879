"""Paths to series, and containers to arrays."""
