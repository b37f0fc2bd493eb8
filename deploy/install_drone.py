"""Install Skymend for a companion computer into the running virtual environment: `make install-drone` runs this."""

import compileall
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
UNUSED_DEPENDENCIES = (
    "uv",
    "sqlalchemy",
    "alembic",
    "mako",
    "greenlet",
    "uvloop",
    "watchfiles",
    "networkx",
    "setuptools",
)
"""Flower and scikit-image require these, for parts that a drone never imports."""
UNUSED_FILES = (
    "onnxruntime/capi/libonnxruntime.so.*",
    "skimage/data/*.png",
    "skimage/data/*.jpg",
    "**/*.c",
    "**/*.cpp",
)
"""ONNX Runtime's C library, which its Python module does not load, sample images, and compiled modules' sources."""
MAVLINK_DIALECTS = {"__init__", "all", "ardupilotmega", "common"}
SERVICE_MODULES = (
    "skymend.cli.main",
    "skymend.api.drone",
    "skymend.api.flight_service",
    "skymend.api.inspection",
    "skymend.api.mission",
    "skymend.api.waypoints",
    "skymend_client.drone.service",
    "skymend_client.inspection.live_service",
    "skymend_client.waypoints.outputs",
)


def run_pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def install_packages(omitted_names: tuple[str, ...]) -> None:
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    options = "--no-compile", "--constraint", ROOT / "requirements.lock"
    run_pip("install", *options, *(text for text in requirements if not text.startswith(omitted_names)))
    run_pip("install", "--no-compile", "--no-deps", "--force-reinstall", ROOT)
    run_pip("uninstall", "--yes", "--quiet", *UNUSED_DEPENDENCIES)


def delete_unused_files() -> None:
    """Delete the libraries' test suites, the files of `UNUSED_FILES`, and the MAVLink dialects that are not used."""
    for directory in list(SITE_PACKAGES.glob("*/**/tests")):
        shutil.rmtree(directory, ignore_errors=True)
    for pattern in UNUSED_FILES:
        for path in list(SITE_PACKAGES.glob(pattern)):
            path.unlink()
    for path in list(SITE_PACKAGES.glob("pymavlink/dialects/v*/*.*")):
        if path.stem not in MAVLINK_DIALECTS:
            path.unlink()


def compile_service_modules() -> None:
    """The service cannot write bytecode, and starts slowly without it. That of every module would take 150 MB."""
    for directory in SITE_PACKAGES.glob("skymend*"):
        compileall.compile_dir(directory, quiet=1)
    script = f"import sys; sys.dont_write_bytecode = False; import {', '.join(SERVICE_MODULES)}"
    subprocess.run([sys.executable, "-I", "-c", script], check=True)


def main() -> None:
    if sys.prefix == sys.base_prefix:
        sys.exit("run this with the Python of a new virtual environment, as `make install-drone` does")
    sys.path.insert(0, str(ROOT / "common"))
    installation = runpy.run_path(str(ROOT / "common/skymend_common/utils/installation.py"))
    marker_path = Path(sys.prefix, installation["DRONE_MARKER_FILE"])
    if not marker_path.exists() and (SITE_PACKAGES / "torch").exists():
        sys.exit(f"{sys.prefix} holds a full install: give another DRONE_PREFIX")
    marker_path.touch()
    install_packages(tuple(name.replace("_", "-") for name in installation["OMITTED_LIBRARIES"]))
    delete_unused_files()
    compile_service_modules()
    size_mb = sum(path.lstat().st_size for path in Path(sys.prefix).rglob("*")) / 1e6
    print(f"Installed {size_mb:.0f} MB into {sys.prefix}. Left out, with what needs it:")
    for name, purpose in installation["OMITTED_LIBRARIES"].items():
        print(f"  {name}: {purpose}")


if __name__ == "__main__":
    main()
