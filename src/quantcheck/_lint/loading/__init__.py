"""Whether the config, the model's class and the tokenizer load in transformers, which vLLM uses."""
