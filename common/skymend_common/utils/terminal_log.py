"""Warnings for interactive use: one `level: message` line per record on standard error."""

import logging
import sys

from skymend_common.utils.service_log import LOGGER_NAMES


class _StandardErrorHandler(logging.Handler):
    """Resolves `sys.stderr` for each record, so that a progress bar can redirect the lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.levelname.lower()}: {record.getMessage()}", file=sys.stderr)


def log_warnings_to_stderr() -> None:
    for name in LOGGER_NAMES:
        logging.getLogger(name).handlers = [_StandardErrorHandler(logging.WARNING)]
