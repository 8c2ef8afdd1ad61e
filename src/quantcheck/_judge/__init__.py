"""Measurements in, findings out. One file holds one family of rules."""
