"""The passes that a model is put through, driven from the child process."""
