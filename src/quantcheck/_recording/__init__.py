"""Recordings: the reference's stored side of a comparison, and the cache of them."""
