"""A translation for each protocol, from its bodies to requests and from results to its replies."""
