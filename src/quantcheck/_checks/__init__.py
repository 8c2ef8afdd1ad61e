"""The checks, one in each folder, and what they share. `spec.py` describes a folder's parts."""
