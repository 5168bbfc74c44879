"""The store, summaries and statistics."""
