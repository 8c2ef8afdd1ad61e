"""Metrics that several checks share: activation errors, rotations and statistics."""
