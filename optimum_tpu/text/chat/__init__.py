"""Conversations: how a model's template writes them, and how its replies are read."""
