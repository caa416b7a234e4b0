"""The server's log: lines on stderr, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname,
            "severity": record.levelname,  # the name that Cloud Logging reads
            "target": record.name,
            "message": super().format(record),
        }
        return json.dumps(entry)


def configure(level: str, as_json: bool) -> None:
    """Starts the log. The level is this package's alone: at their lower levels, libraries log URLs and headers."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("optimum_tpu").setLevel(level)
