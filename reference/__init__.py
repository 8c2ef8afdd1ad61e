"""Slow, plain versions of quantcheck's measurements, which the tests hold the fast path to.

Nothing here imports quantcheck.
"""
