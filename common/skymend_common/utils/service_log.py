"""Structured logging for the server and the drone: one JSON object per line on standard error."""

import json
import logging
from datetime import UTC, datetime

LOGGER_NAMES = ("skymend", "skymend_client", "skymend_common", "skymend_server")


class _JsonLinesFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_json_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLinesFormatter())
    for logger in map(logging.getLogger, LOGGER_NAMES):
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)
