"""What a checkpoint's files foretell about vLLM, with no engine and no GPU."""
