"""Engines that stay loaded, and answer one request after another."""
