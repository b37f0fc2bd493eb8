"""Check that this computer and this installation can run Skymend."""

import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import psutil
from packaging.requirements import Requirement

from skymend.diagnostics.results import Note
from skymend_client.utils.parallel import get_cpu_count
from skymend_common.utils.cache import get_cache_directory
from skymend_common.utils.errors import SetupError
from skymend_common.utils.installation import OMITTED_LIBRARIES, describe_omitted_libraries, is_drone_install

MIN_MEMORY_GB = 0.7
RECOMMENDED_MEMORY_GB = 2.0
MIN_DISK_GB = 0.5

_COMPILED_MODULES = ("numpy", "cv2", "av", "onnxruntime", "grpc", "shapely", "pyproj", "rasterio")
_EXTRA_DESCRIPTIONS = {"map": "`skymend map`", "simulation": "Flower's simulation engine"}
_IMPORT_SCRIPT = "import sys, skymend_common\nfor name in sys.argv[1:]: print(name, flush=True); __import__(name)"


def describe_system() -> str:
    return f"{platform.system()} on {platform.machine()}, {get_cpu_count()} cores, Python {platform.python_version()}"


def check_memory() -> str:
    free_gb = psutil.virtual_memory().available / 1e9
    if free_gb < MIN_MEMORY_GB:
        raise SetupError(
            f"{free_gb:.1f} GB is free, and an inspection needs {MIN_MEMORY_GB} GB: close other programs",
            code="memory_insufficient",
        )
    if free_gb < RECOMMENDED_MEMORY_GB:
        return Note(f"{free_gb:.1f} GB free; the demo, masks and maps may need {RECOMMENDED_MEMORY_GB:.0f} GB")
    return f"{free_gb:.1f} GB free"


def check_cache() -> str:
    hint = "set SKYMEND_CACHE to another directory"
    try:
        directory = get_cache_directory("backbones").parent
    except OSError as error:
        raise SetupError(
            f"{error.filename} cannot be created ({error.strerror}): {hint}", code="cache_not_creatable"
        ) from error
    return check_disk(directory, hint)


def check_disk(directory: Path, alternative_hint: str = "move the directory") -> str:
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise SetupError(
            f"{directory} cannot be written ({error.strerror}): run as its owner, or {alternative_hint}",
            code="directory_not_writable",
        ) from error
    free_gb = shutil.disk_usage(directory).free / 1e9
    if free_gb < MIN_DISK_GB:
        raise SetupError(
            f"{directory} has only {free_gb:.1f} GB free: free some space, or {alternative_hint}",
            code="disk_space_insufficient",
        )
    return f"{free_gb:.0f} GB free in {directory}"


def check_libraries() -> str:
    omitted_names = {name.replace("_", "-") for name in OMITTED_LIBRARIES} if is_drone_install() else set()
    if unmet := [text for text in _find_unmet_requirements("skymend") if Requirement(text).name not in omitted_names]:
        raise SetupError(
            f"{unmet[0]} is missing or has an incompatible version: {_format_pip_command(*unmet)}",
            code="library_missing",
        )
    check_imports(*_COMPILED_MODULES)
    if omitted_names:
        return Note(f"this is the drone install, which leaves out {describe_omitted_libraries()}")
    return f"all libraries that Skymend {metadata.version('skymend')} needs are installed, and the compiled ones load"


def check_extras() -> str:
    if missing_extras := [name for name in _EXTRA_DESCRIPTIONS if _find_unmet_requirements("skymend", name)]:
        commands = {name: _format_pip_command(f"skymend[{name}]") for name in missing_extras}
        return Note("; ".join(f"{_EXTRA_DESCRIPTIONS[name]} needs {command}" for name, command in commands.items()))
    return f"{' and '.join(_EXTRA_DESCRIPTIONS)} are installed"


def check_imports(*modules: str) -> None:
    """Import `modules` in a subprocess, since a library built for another CPU crashes the process that loads it."""
    process = subprocess.run([sys.executable, "-P", "-c", _IMPORT_SCRIPT, *modules], capture_output=True, check=False)
    if process.returncode:
        module = (process.stdout.decode(errors="replace").split() or ["skymend"])[-1]
        cause = (process.stderr.decode(errors="replace").strip().splitlines() or [f"status {process.returncode}"])[-1]
        hint = "install torch and torchvision from one index" if "torch" in cause else "install it again"
        raise SetupError(f"{module} cannot be loaded ({cause}): {hint}", code="library_import_failed")


def _find_unmet_requirements(distribution: str, extra: str = "") -> list[str]:
    """Return the unmet requirements of `distribution`, or with `extra` only those that the extra adds."""
    unmet = []
    for requirement in map(Requirement, metadata.requires(distribution) or ()):
        applies_with_extra = not requirement.marker or requirement.marker.evaluate({"extra": extra})
        applies_without_extra = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if not applies_with_extra or (extra and applies_without_extra):
            continue
        try:
            is_met = requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
        except metadata.PackageNotFoundError:
            is_met = False
        if not is_met or any(
            _find_unmet_requirements(requirement.name, required_extra) for required_extra in requirement.extras
        ):
            requirement.marker = None
            unmet.append(str(requirement))
    return unmet


def _format_pip_command(*requirements: str) -> str:
    """Name this interpreter's pip, since any other would search PyPI, where Skymend is not published."""
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])
