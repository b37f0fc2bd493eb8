"""Generate the inputs that cases name, cache them for later runs, and run a case on them."""

import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import psutil

from benchmarks.measure import Cost, get_cpu_seconds, start_command
from benchmarks.suite.cases import Case, Command
from skymend_common.utils.cache import get_cache_directory

Factory = Callable[["BenchmarkInputs", Path], Any]
"""Writes an input at or under the path, and returns the value that cases receive. None stands for that path."""
Scope = Literal["cached", "shared", "per_case"]
InputSize = tuple[int, str] | str | None
"""The count and unit at the small size, the name of the input that determines them, or None if there is one size."""


@dataclass(frozen=True)
class InputDefinition:
    factory: Factory
    scope: Scope
    size: InputSize
    suffix: str


INPUTS: dict[str, InputDefinition] = {}


def _register_input(scope: Scope, size: InputSize = None, suffix: str = "") -> Callable[[Factory], Factory]:
    """Return a decorator that registers the function `make_NAME` as the input `$NAME`."""

    def register_factory(factory: Factory) -> Factory:
        name = factory.__name__.removeprefix("make_")
        assert name not in INPUTS, f"two inputs are named {name}"
        INPUTS[name] = InputDefinition(factory, scope, size, suffix)
        return factory

    return register_factory


cached_input = partial(_register_input, "cached")
"""A file or directory that stays in the work directory."""
shared_input = partial(_register_input, "shared")
"""A value that lasts while a subject's cases run at one size, such as a server."""
per_case_input = partial(_register_input, "per_case")
"""A value that a case consumes, and that is created again for the next."""


@per_case_input()
def make_out(inputs: "BenchmarkInputs", path: Path) -> None:
    """An output path that does not exist yet."""


class BenchmarkInputs(ExitStack):
    """The inputs at one `scale`, as `inputs["name"]`. Exiting the context stops the services that it started."""

    def __init__(
        self, work_directory: Path, seed: int, scale: int, cases: Iterable[Case], timeout_s: float = 300
    ) -> None:
        super().__init__()
        self.work_directory = work_directory
        self.seed = seed
        self.scale = scale
        self._timeout_s = timeout_s
        self._producers = {case.output_name: case for case in cases if case.output_name}
        self._values: dict[str, Any] = {}
        self._case_exit_stack = ExitStack()
        temporary_directory = tempfile.TemporaryDirectory(dir=work_directory, prefix="scratch-")
        self._temporary_directory = Path(self.enter_context(temporary_directory))

    def get_case_size(self, case: Case) -> tuple[int, str] | None:
        """Return the count and unit of the first input of `case` that has two sizes."""
        return next(filter(None, map(self._get_input_size, case.input_names)), None)

    def __getitem__(self, name: str) -> Any:
        """Return the input `name`. A failure to create it is cached, so that it costs time only once."""
        if name not in self._values or (name in INPUTS and INPUTS[name].scope == "per_case"):
            try:
                self._values[name] = self._create_input(name) if name in INPUTS else self._get_case_output(name)
            except Exception as error:
                self._values[name] = error
        if isinstance(self._values[name], Exception):
            raise self._values[name]
        return self._values[name]

    def run_case(self, case: Case) -> Cost:
        """Measure `case`. The CPU time includes that of the running servers and drones."""
        with self._case_exit_stack:
            values = {name: self[name] for name in case.input_names}
            services = psutil.Process().children(recursive=True)
            initial_cpu_s = get_cpu_seconds(*services)
            cost = case.measure_cost(values, self._create_cache_environment(), self._timeout_s)
            service_cpu_s = get_cpu_seconds(*services) - initial_cpu_s
        if case.output_name:
            path = self._get_cache_path(case.output_name)
            shutil.rmtree(path, ignore_errors=True)
            values["out"].rename(path)
        return replace(cost, cpu_seconds=cost.cpu_seconds + service_cpu_s)

    def start_service(self, case: Command, *, is_shared: bool = False, **overrides: object) -> str:
        """Start `case` with `overrides` replacing its inputs, and return the output line that shows it is ready.

        It runs until the current case ends or, if `is_shared`, until this context exits.
        """
        command = case.build_command({name: overrides.get(name) or self[name] for name in case.input_names})
        service = start_command(
            *command, ready_pattern=case.ready_pattern, env=self._create_cache_environment(), timeout_s=self._timeout_s
        )
        return (self if is_shared else self._case_exit_stack).enter_context(service).stdout

    def enter_case_context(self, context: AbstractContextManager) -> Any:
        """Enter `context` until the current case ends."""
        return self._case_exit_stack.enter_context(context)

    def _get_input_size(self, name: str) -> tuple[int, str] | None:
        if name in self._producers:
            return self.get_case_size(self._producers[name])
        size = INPUTS[name].size
        return self._get_input_size(size) if isinstance(size, str) else size and (size[0] * self.scale, size[1])

    def _create_input(self, name: str) -> Any:
        definition = INPUTS[name]
        file_name = name + definition.suffix
        if definition.scope != "cached":
            path = Path(tempfile.mkdtemp(dir=self._temporary_directory), file_name)
            return definition.factory(self, path) or path
        directory = self._get_cache_path(name)
        if not (directory / "done").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            definition.factory(self, directory / file_name)
            (directory / "done").touch()
        return directory / file_name

    def _get_case_output(self, name: str) -> Path:
        if not self._get_cache_path(name).exists():
            self.run_case(self._producers[name])
        return self._get_cache_path(name)

    def _get_cache_path(self, name: str) -> Path:
        return self.work_directory / (f"{name}-x{self.scale}" if self._get_input_size(name) else name)

    def _create_cache_environment(self) -> dict[str, str]:
        """Return the environment variable of a new cache that has the backbones and no features."""
        directory = Path(tempfile.mkdtemp(dir=self._temporary_directory))
        (directory / "backbones").symlink_to(get_cache_directory("backbones"))
        return {"SKYMEND_CACHE": str(directory)}
