"""transformers, for machines without vLLM."""
