"""The sweep of model families."""
