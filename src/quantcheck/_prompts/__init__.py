"""Prompts: reading them from files and data sets, rendering chats, and parsing answers."""
