"""A content-addressed index of a drone's labelled images, so that moving a file does not change the dataset."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from skymend_client.datasets.scene_directories import find_scenes
from skymend_client.datasets.scenes import summarize_scene
from skymend_client.training.dataset import Example, scan
from skymend_common.utils.atomic import write_atomic
from skymend_common.utils.errors import InputError

log = logging.getLogger(__name__)
_EXAMPLES_ADAPTER = TypeAdapter(list[Example])


def write_examples(path: Path, examples: Sequence[Example]) -> None:
    """Write `examples` to `path` as a JSON list, which a drone accepts instead of a labelled directory."""
    absolute_examples = [
        replace(
            example,
            path=example.path.absolute(),
            mask=example.mask and example.mask.absolute(),
            scene_labels=example.scene_labels and example.scene_labels.absolute(),
        )
        for example in examples
    ]
    write_atomic(path, _EXAMPLES_ADAPTER.dump_json(absolute_examples))


class DatasetIndex:
    def __init__(self) -> None:
        self._digests: dict[tuple[Path, int, int], bytes] = {}
        self._logged_warnings: set[str] = set()
        self.file_digests: dict[Path, str] = {}
        """The SHA-256 of each file of the latest scan."""

    def scan_sources(self, sources: Sequence[Path]) -> dict[str, Example]:
        """Return the examples in `sources` by sample ID."""
        return self.index_examples(example for source in sources for example in self._read_source(source))

    def index_examples(self, examples: Iterable[Example]) -> dict[str, Example]:
        """Return the readable `examples` by sample ID, a hash of the image, the mask and the label.

        A region of a scene also hashes its position and the scene's labels.
        The ledger stores the IDs, so the hash must not change.
        """
        cached_digests = self._digests
        self._digests = {}
        self.file_digests = {}

        @cache
        def hash_file(path: Path | None) -> bytes:
            if path is None:
                return b""
            stat = path.stat()
            key = path, stat.st_size, stat.st_mtime_ns
            self._digests[key] = cached_digests.get(key) or hashlib.sha256(path.read_bytes()).digest()
            self.file_digests[path] = self._digests[key].hex()
            return self._digests[key]

        get_summary = cache(summarize_scene)
        examples_by_id: dict[str, Example] = {}
        for example in examples:
            try:
                content = hash_file(example.path) + hash_file(example.mask) + str(example.label).encode()
                if example.scene_labels:
                    content += get_summary(example.path, example.scene_labels).digest + repr(example.region).encode()
            except InputError as error:
                self._warn_once(str(error))
            except OSError as error:
                self._warn_once(f"{error.filename} is skipped: {error.strerror}")
            else:
                examples_by_id.setdefault(hashlib.sha256(content).hexdigest()[:24], example)
        return examples_by_id

    def _read_source(self, source: Path) -> list[Example]:
        scan_loggers = [logging.getLogger(function.__module__) for function in (scan, find_scenes)]
        for scan_logger in scan_loggers:
            scan_logger.addFilter(self._redirect_warning)
        try:
            return _EXAMPLES_ADAPTER.validate_json(source.read_bytes()) if source.is_file() else scan([source])
        except InputError as error:
            self._warn_once(str(error))
            return []
        finally:
            for scan_logger in scan_loggers:
                scan_logger.removeFilter(self._redirect_warning)

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log.warning("%s", message)

    def _redirect_warning(self, record: logging.LogRecord) -> bool:
        """A logging filter that deduplicates the warnings of `scan`, which runs every few seconds."""
        self._warn_once(record.getMessage())
        return False
