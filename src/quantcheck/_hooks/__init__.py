"""What every check shares inside an engine's workers. It knows no engine and no check."""
