"""Weights and a recipe to a batched Q function."""
