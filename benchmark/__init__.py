"""What `scripts/benchmark` runs. Nothing here is a test."""
