"""The passes on a running server. They need neither torch nor an engine."""
