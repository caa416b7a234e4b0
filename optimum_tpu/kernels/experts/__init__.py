"""Mixtures of experts: the routing, and a grouped product for each platform."""
