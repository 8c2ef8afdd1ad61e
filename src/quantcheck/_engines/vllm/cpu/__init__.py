"""Emulated kernels, for the formats that vLLM's CPU build loads but can't run."""
