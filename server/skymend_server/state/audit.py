"""The audit log. Each event is written to the database and to the service log."""

import logging
import time

from skymend_common.utils.database import Database, get_utc_timestamp
from skymend_common.utils.errors import SetupError

log = logging.getLogger(__name__)
_REJECTION_LOG_INTERVAL_S = 3600
_MAX_TEXT_LENGTH = 400


class AuditLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._suppressed_until: dict[tuple[str, str], float] = {}

    def record_event(self, actor: str, action: str, detail: str = "", level: int = logging.INFO) -> None:
        """Record that `actor` did `action`. Programs match on `action`, so its values must not be reworded."""
        detail = sanitize_text(detail)
        log.log(
            level,
            ": ".join(filter(None, (f"{actor} {action}", detail))),
            extra={"fields": {"actor": actor, "action": action}},
        )
        try:
            statement = "INSERT INTO audit (time, actor, action, detail) VALUES (?, ?, ?, ?)"
            self._database.execute_write(statement, get_utc_timestamp(), actor, action, detail, durable=False)
        except SetupError as error:
            log.error("an audit event was not stored: %s", error)

    def record_rejection(self, actor: str, detail: str) -> None:
        """Record a rejection, rate-limited per `actor` and `detail`, since a rejected drone keeps reconnecting."""
        now = time.monotonic()
        if now >= self._suppressed_until.get((actor, detail), now):
            self._suppressed_until = {key: end for key, end in list(self._suppressed_until.items()) if end > now}
            self._suppressed_until[actor, detail] = now + _REJECTION_LOG_INTERVAL_S
            self.record_event(actor, "was refused", detail)

    def list_latest_events(self, limit: int) -> list[dict[str, str]]:
        query = "SELECT time, actor, action, detail FROM audit ORDER BY id DESC LIMIT ?"
        return [dict(row) for row in self._database.fetch_rows(query, limit)]


def sanitize_text(text: str) -> str:
    """Truncate untrusted `text` and replace its control characters, so that it is safe to print to a terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:_MAX_TEXT_LENGTH])
