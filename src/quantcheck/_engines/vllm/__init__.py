"""Stock vLLM, reached through a worker extension. Nothing else imports vllm."""
