"""Reads a job's input files, in each of their formats, as a stream of records."""
