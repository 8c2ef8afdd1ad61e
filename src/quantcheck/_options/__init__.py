"""Options: command-line flags, Python keywords, the policy file and vLLM's engine flags."""
