"""What runs beside the model, inside each worker. Knows torch modules, not engines."""
