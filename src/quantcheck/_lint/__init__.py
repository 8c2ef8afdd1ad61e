"""Lint: predict load crashes and silent misloads in vLLM from a checkpoint's files alone."""
