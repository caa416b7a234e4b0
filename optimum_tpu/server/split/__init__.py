"""The server in several processes: the command's own runs the engine, and its children, the front ends, speak HTTP."""
