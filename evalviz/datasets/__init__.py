"""Transitions from episodes: record, mix, filter, iterate, export, diagnose."""
