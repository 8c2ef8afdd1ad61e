"""What goes into the models."""
