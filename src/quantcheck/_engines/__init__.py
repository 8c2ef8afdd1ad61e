"""vLLM and transformers behind one interface, and the child process that holds one."""
