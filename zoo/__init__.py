"""Healthy and broken checkpoints, for the tests and for the scripts that measure the product."""
