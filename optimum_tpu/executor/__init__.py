"""Runs the engine's steps on the devices."""
