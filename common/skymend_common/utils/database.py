"""A SQLite database with schema migrations, shared between threads and processes."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from skymend_common.utils.errors import SetupError


def get_utc_timestamp() -> str:
    """Return the current UTC time in ISO 8601, to the second."""
    return datetime.now(UTC).isoformat(timespec="seconds")


class Database:
    def __init__(self, path: Path, *migrations: str) -> None:
        """Open or create `path`. `migrations[n]` is the SQL script from schema version n to n + 1, where 0 is empty."""
        self._path = path
        self._lock = threading.RLock()
        with self._translate_errors():
            self._connection = sqlite3.connect(path, timeout=30, check_same_thread=False)
            self._connection.row_factory = sqlite3.Row
            if (version := self._get_schema_version()) > len(migrations):
                raise SetupError(
                    f"{path} was written by a newer Skymend (schema version {version}, supported up to"
                    f" {len(migrations)}): upgrade this one",
                    code="database_version_too_new",
                )
            if version < len(migrations):
                self._apply_migrations(migrations)

    @contextmanager
    def begin_transaction(self, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """Commit if the block succeeds. Without `durable`, a commit survives a crash but may not survive power loss."""
        with self._lock, self._translate_errors(), self._connection:
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            yield self._connection

    def execute_write(self, statement: str, *values: object, durable: bool = True) -> int:
        """Run `statement` with the parameters `values` in its own transaction, and return the affected row count."""
        with self.begin_transaction(durable) as connection:
            return connection.execute(statement, values).rowcount

    def fetch_rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self._lock, self._translate_errors():
            return self._connection.execute(query, values).fetchall()

    def fetch_row(self, query: str, *values: object) -> sqlite3.Row | None:
        """Return the first row of `query`, or None if it has none."""
        return next(iter(self.fetch_rows(query, *values)), None)

    def _apply_migrations(self, migrations: tuple[str, ...]) -> None:
        self._connection.execute("PRAGMA journal_mode = WAL")
        with self._connection:
            # Another process may be migrating too, so the version is read again under the write lock.
            self._connection.execute("BEGIN IMMEDIATE")
            for statement in "".join(migrations[self._get_schema_version() :]).split(";\n"):
                self._connection.execute(statement)
            self._connection.execute(f"PRAGMA user_version = {len(migrations)}")

    def _get_schema_version(self) -> int:
        return self._connection.execute("PRAGMA user_version").fetchone()[0]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise SetupError(
                f"{self._path}: {error}: free some space on its disk, and check its owner", code="database_unavailable"
            ) from error
        except sqlite3.DatabaseError as error:
            raise SetupError(f"{self._path}: {error}: restore it from a backup", code="database_corrupt") from error
