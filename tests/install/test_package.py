"""What users install: the wheel, the dependencies that it declares, and the lock."""

import ast
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
PACKAGES = [ROOT / directory for directory in PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]


def get_distribution_names(requirements):
    return {canonicalize_name(Requirement(requirement).name) for requirement in requirements}


@pytest.fixture(scope="module")
def wheel_files(tmp_path_factory):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        return set(archive.namelist())


def test_wheel_contains_all_package_files(wheel_files):
    files = {
        path.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for path in package.rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {".css", ".html", ".js", ".pyi", ".sql", ".typed"} <= {Path(name).suffix for name in files}
    assert {name for name in wheel_files if ".dist-info/" not in name} == files


def test_wheel_contains_licences(wheel_files):
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in wheel_files)
    bundled = {Path(name).with_suffix(".LICENSE").as_posix() for name in wheel_files if "/vendor/" in name}
    assert bundled and bundled <= wheel_files


def test_source_imports_match_declared_dependencies():
    modules = set()
    for path in (path for package in PACKAGES for path in package.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                modules |= {(getattr(node, "module", None) or alias.name).partition(".")[0] for alias in node.names}
    modules -= {*sys.stdlib_module_names, *(package.name for package in PACKAGES)}
    providers = packages_distributions()
    used = {canonicalize_name(providers.get(module, [module])[0]) for module in modules}
    declared = get_distribution_names(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["map"])
    assert used == declared


def test_lock_satisfies_requirements():
    lines = [line for line in (ROOT / "requirements.lock").read_text().splitlines() if not line.startswith("#")]
    pins = {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in map(Requirement, lines)}
    assert not any("/" in line for line in lines)
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            assert requirement.specifier.contains(pins.get(canonicalize_name(requirement.name), "0")), (
                f"run `make lock`: {requirement}"
            )


@pytest.mark.parametrize(
    ("command_prefix", "expected"), [("skymend insp", "inspect"), ("skymend server enrol --ho", "--hours")]
)
def test_bash_completes_commands_and_options(command_prefix, expected):
    script = f"""
        PATH={Path(sys.executable).parent}:$PATH
        eval "$(skymend --show-completion)"
        COMP_WORDS=({command_prefix}) COMP_CWORD={len(command_prefix.split()) - 1}
        _skymend_completion skymend
        echo "${{COMPREPLY[@]}}"
    """
    assert expected in subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.split()
