"""Download a public data set from its publisher, and convert it to Skymend's directory layout."""

import hashlib
import http.client
import tempfile
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
from PIL import Image

from skymend_client.datasets.annotations import infer_split
from skymend_client.datasets.catalogue import CATALOGUE, PublicDataset
from skymend_client.datasets.directories import atomic_directory, extract_archive
from skymend_client.imaging.images import is_mask, read_image, walk_images
from skymend_client.imaging.mask_files import get_mask_path
from skymend_client.utils.parallel import map_parallel
from skymend_common.utils.errors import InputError, SetupError
from skymend_common.utils.progress import ProgressCallback, no_op_progress

MAX_DOWNLOAD_MB = 2000
_TIMEOUT_S = 60


@dataclass(frozen=True)
class FetchResult:
    """The result of `fetch_data`."""

    set: PublicDataset
    pictures: int
    """The number of images written, without masks."""
    sha256: str
    """The digest of the archive."""


def fetch_dataset(
    name: str, output_directory: Path, archive: str | None = None, progress: ProgressCallback = no_op_progress
) -> FetchResult:
    """Fetch the data set `name`. `archive` is a mirror's URL or a file, to use instead of the publisher's copy."""
    dataset = _get_downloadable_dataset(name)
    source = archive or str(dataset.url)
    with (
        atomic_directory(output_directory) as staging_directory,
        tempfile.TemporaryDirectory(dir=staging_directory, prefix=".") as temporary_directory,
    ):
        archive_path = Path(source)
        if source.startswith(("http://", "https://")):
            archive_path = Path(temporary_directory, "download.zip")
            _download_archive(source, archive_path, dataset, progress)
        if dataset.md5 and _compute_digest(archive_path, "md5") != dataset.md5:
            raise InputError(
                f"{source} differs from the published archive: download it again from {dataset.page}",
                code="fetch_checksum_mismatch",
            )
        extract_archive(archive_path, Path(temporary_directory), source)
        _LAYOUT_CONVERTERS[name](Path(temporary_directory), staging_directory)
        image_count = sum(not is_mask(path) for path in walk_images(staging_directory))
        if not image_count:
            raise InputError(
                f"{source} does not hold the images of {name}: download it from {dataset.page}", code="fetch_no_images"
            )
        result = FetchResult(dataset, image_count, _compute_digest(archive_path, "sha256"))
        (staging_directory / "CREDIT.txt").write_text(
            f"{dataset.credit}\nLicence: {dataset.licence}\nPublished at: {dataset.page}\n"
            f"Archive's SHA-256: {result.sha256}\nChanges: files moved and renamed, and any masks made binary.\n",
            "utf-8",
        )
    return result


def _get_downloadable_dataset(name: str) -> PublicDataset:
    if name not in CATALOGUE:
        raise InputError(
            f"there is no data set {name!r}: choose from {', '.join(_LAYOUT_CONVERTERS)}", code="fetch_unknown_dataset"
        )
    dataset = CATALOGUE[name]
    if not dataset.url:
        raise InputError(
            f"{name} states no licence, so Skymend does not download it: ask for terms at {dataset.page}",
            code="fetch_no_licence",
        )
    return dataset


def _download_archive(url: str, output_path: Path, dataset: PublicDataset, progress: ProgressCallback) -> None:
    try:
        request = urllib.request.Request(url, headers={"User-Agent": "skymend"})
        with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response, output_path.open("wb") as file:
            content_length = int(response.headers.get("Content-Length", 0))
            while chunk := response.read(1 << 20):
                if max(content_length, file.tell()) > MAX_DOWNLOAD_MB * 1e6:
                    raise InputError(
                        f"{url} is over {MAX_DOWNLOAD_MB} MB, so it is not {dataset.name}: check it",
                        code="fetch_download_too_large",
                    )
                file.write(chunk)
                progress("Downloading, MB", file.tell() >> 20, content_length >> 20 or None)
            if file.tell() < content_length:
                raise OSError("the connection closed early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise SetupError(
            f"cannot download {url} ({getattr(error, 'reason', error)}): try again, or get the archive from"
            f" {dataset.page} and give it with --archive",
            code="fetch_download_failed",
        ) from error


def _compute_digest(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def _move_file(path: Path, directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    return path.rename(directory / path.name)


def _convert_lawn_cover(input_directory: Path, output_directory: Path) -> None:
    """The archive has the splits train, validation and test. Each x.png has an x_mask.png that is white on soil."""

    def convert_image(path: Path) -> None:
        if (mask_path := path.with_name(f"{path.stem}_mask.png")).is_file():
            split = infer_split(path.parent.relative_to(input_directory)) or "train"
            output_path = _move_file(path, output_directory / split / "lawn")
            mask = cv2.cvtColor(read_image(mask_path), cv2.COLOR_RGB2GRAY) > 127
            Image.fromarray(mask).save(get_mask_path(output_path))

    list(map_parallel(convert_image, list(walk_images(input_directory)), "", no_op_progress))


def _convert_scenes(input_directory: Path, output_directory: Path) -> None:
    for path in list(walk_images(input_directory)):
        if path.parent.parent.name == "Images":
            _move_file(path, output_directory / path.parent.name)


def _convert_survey(input_directory: Path, output_directory: Path) -> None:
    for path in list(walk_images(input_directory)):
        if path.parent.name == "images":
            _move_file(path, output_directory / "photos")
    for path in input_directory.glob("*/LICENSE"):
        _move_file(path, output_directory)


_LAYOUT_CONVERTERS: dict[str, Callable[[Path, Path], None]] = {
    "lawn-cover": _convert_lawn_cover,
    "scenes": _convert_scenes,
    "survey": _convert_survey,
}
