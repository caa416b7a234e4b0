"""Anthropic's `/v1/messages`, without its hosted tools."""
