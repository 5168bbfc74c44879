"""The one play loop, and replay."""
