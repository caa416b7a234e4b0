"""The protocols that agents speak: OpenAI's Responses and Anthropic's Messages, and what the two share."""
