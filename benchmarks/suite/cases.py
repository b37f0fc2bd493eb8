"""The types of benchmark case, each with its own timed interval. In a case's text, `$name` refers to an input."""

import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from string import Template

import psutil

from benchmarks.measure import (
    SKYMEND_COMMAND,
    Cost,
    get_cpu_seconds,
    get_peak_memory_mb,
    measure_command,
    start_command,
)

Values = Mapping[str, object]

_CALL_SCRIPT = """
import pkgutil, resource, time
from pathlib import Path
{imports}
for name in {names}:
    pkgutil.resolve_name(name)
def read_clocks():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return time.perf_counter(), sum(usage.ru_utime + usage.ru_stime for usage in usages)
start_times = read_clocks()
{code}
print("\\n", *(end - start for start, end in zip(start_times, read_clocks())))
"""
_PAINT_TIMER_SCRIPT = """window.paintedMs = new Promise((resolve, reject) => {
  setTimeout(() => reject("timed out waiting for the case's selector"), %d);
  const isLoading = (image) => !image.complete && image.getBoundingClientRect().top < innerHeight;
  (function checkPainted() {
    const isPainted = document.querySelector(`%s`) && ![...document.images].some(isLoading);
    requestAnimationFrame(isPainted ? () => setTimeout(() => resolve(performance.now())) : checkPainted);
  })();
})"""


@dataclass(frozen=True)
class Case:
    text: str
    _: KW_ONLY
    peer: "Case | None" = None
    """Another tool that does the same job on the same input."""
    name: str = ""
    """The title in the table. By default it is derived from `text`."""
    output_name: str = ""
    """The input name under which later cases use this one's `$out`."""
    ready_pattern: str = ""
    """For a long-running process, the pattern of the output line that stops the timer."""

    @property
    def input_names(self) -> list[str]:
        return Template(self.text).get_identifiers()

    @property
    def title(self) -> str:
        return self.name or f"`{self._format_text()}`"

    def _format_text(self) -> str:
        return Template(self.text).substitute({name: name.upper() for name in self.input_names})

    def build_command(self, values: Values) -> tuple[str, ...]:
        raise NotImplementedError

    def measure_cost(self, values: Values, env: dict[str, str], timeout_s: float) -> Cost:
        if not self.ready_pattern:
            return measure_command(*self.build_command(values), env=env, timeout_s=timeout_s, quiet=True)
        with start_command(
            *self.build_command(values), ready_pattern=self.ready_pattern, env=env, timeout_s=timeout_s
        ) as cost:
            return cost


class Python(Case):
    """The arguments of `python`, timed as a whole process."""

    def build_command(self, values: Values) -> tuple[str, ...]:
        return sys.executable, *(Template(word).substitute(values) for word in shlex.split(self.text))


class Command(Python):
    """The arguments of `skymend`, timed as a whole process."""

    def _format_text(self) -> str:
        return f"skymend {super()._format_text()}"

    def build_command(self, values: Values) -> tuple[str, ...]:
        return *SKYMEND_COMMAND, *super().build_command(values)[1:]


class Call(Case):
    """Statements, timed in a new process once the dotted names in them are loaded."""

    def build_command(self, values: Values) -> tuple[str, ...]:
        names = re.findall(r"\b(?:skymend|benchmarks)(?:\.\w+)+", self.text)
        imports = "\n".join({f"import {name.partition('.')[0]}" for name in names})
        literals = {
            name: f"Path({str(value)!r})" if isinstance(value, Path) else repr(value) for name, value in values.items()
        }
        code = Template(self.text).substitute(literals)
        return sys.executable, "-c", _CALL_SCRIPT.format(imports=imports, names=names, code=code)

    def measure_cost(self, values: Values, env: dict[str, str], timeout_s: float) -> Cost:
        cost = super().measure_cost(values, env, timeout_s)
        if self.ready_pattern:
            return cost
        wall_s, cpu_s = map(float, cost.stdout.split()[-2:])
        return replace(cost, seconds=wall_s, cpu_seconds=cpu_s)


@dataclass(frozen=True)
class Page(Case):
    """A file or an address, timed in a new Chromium until `selector` and the visible images are painted."""

    selector: str
    """A CSS selector."""

    def measure_cost(self, values: Values, env: dict[str, str], timeout_s: float) -> Cost:
        from tests.support.browser import LAPTOP_VIEWPORT, launch_chromium

        address = Template(self.text).substitute(values)
        services = set(psutil.Process().children(recursive=True))

        def get_browser_processes() -> set[psutil.Process]:
            return set(psutil.Process().children(recursive=True)) - services

        with launch_chromium() as browser, browser.new_page(viewport=LAPTOP_VIEWPORT) as page:
            page.set_default_timeout(1000 * timeout_s)
            page.add_init_script(_PAINT_TIMER_SCRIPT % (1000 * timeout_s, self.selector))
            page.wait_for_timeout(500)  # Excludes the browser's start-up.
            initial_cpu_s = get_cpu_seconds(*get_browser_processes())
            page.goto(address if "://" in address else Path(address).as_uri(), wait_until="commit")
            painted_ms = page.evaluate("window.paintedMs")
            chromium = [process for process in get_browser_processes() if "chrom" in process.name()]
            return Cost(
                painted_ms / 1000,
                get_cpu_seconds(*get_browser_processes()) - initial_cpu_s,
                max(map(get_peak_memory_mb, chromium)),
            )
