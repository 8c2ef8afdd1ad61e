"""lm-eval's tasks, as requests for any engine. Only here is lm-eval, an extra, imported."""
