#!/bin/sh
# The TPU driver locks memory. A container without privileges can only take as much as the platform allows.
ulimit -l unlimited 2>/dev/null || ulimit -l "$(ulimit -H -l)"

# With exec the server is the process that gets SIGTERM, so it drains. A later --hostname replaces this one.
exec optimum-tpu serve --hostname 0.0.0.0 "$@"
