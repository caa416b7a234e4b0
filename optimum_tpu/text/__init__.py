"""From text to requests and back, once for the server, batch jobs and the commands."""
