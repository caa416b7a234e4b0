"""Speculation: a step runs guesses at a sequence's next tokens, and draws a token after each.

A draw depends only on the seed and its place. So while the draws equal the drafts, they are those of plain steps.
"""
