"""The transformers engine, for machines without vLLM and for disk offload."""
