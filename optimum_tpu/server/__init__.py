"""The HTTP server: the routes of text-generation-inference, OpenAI and Anthropic, on one request path."""
