"""Stable-Baselines3, TensorBoard and Weights & Biases."""
