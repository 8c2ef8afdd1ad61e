"""The engines that run a model, behind one interface and a registry of their capabilities."""
