"""Time every command, page and API entry point on generated inputs of two sizes, and print Markdown tables.

python -m benchmarks [--small] [--json] [SUBJECT or part of a case's name ...]
"""

import argparse
import json
import logging
import os
import platform
import random
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.measure import Cost
from benchmarks.suite.cases import Case
from benchmarks.suite.inputs import BenchmarkInputs
from benchmarks.suite.subjects import ALL_CASES, SUBJECTS
from benchmarks.suite.table import Row, format_markdown
from skymend_client.utils.parallel import get_cpu_count


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.partition("\n")[0])
    parser.add_argument("only", nargs="*", help=f"subjects ({', '.join(SUBJECTS)}), or substrings of case names")
    parser.add_argument("--small", action="store_true", help="skip the large size")
    parser.add_argument("--no-peers", action="store_true", help="time only Skymend")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the tables")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="caches the inputs (%(default)s)")
    parser.add_argument("--seed", type=int, help="seed of the inputs; by default the latest in --work, or a new one")
    parser.add_argument("--timeout", type=float, default=180, help="seconds before a case fails (%(default)s)")
    return parser.parse_args()


def try_run_case(inputs: BenchmarkInputs, case: Case, row: Row) -> Cost | None:
    """Return the cost of `case`, or record its failure in `row` and return None."""
    try:
        cost = replace(inputs.run_case(case), stdout="")
    except Exception as error:
        message = error.stderr if isinstance(error, subprocess.CalledProcessError) else None
        if isinstance(error, subprocess.TimeoutExpired):
            message = f"still running after {error.timeout:.0f} s"
        reason = (message or repr(error)).strip().rpartition("\n")[2][:300]
        row.failures.append(f"{'its peer, ' * (case.title != row.case)}at size x{inputs.scale}: {reason}")
        cost = None
    print(f"x{inputs.scale} {case.title}: {cost or row.failures[-1]}", file=sys.stderr, flush=True)
    return cost


def run_subject(
    subject: str, cases: list[Case], work_directory: Path, seed: int, options: argparse.Namespace
) -> list[Row]:
    """Run `cases` and their peers at each size, and return one row per case."""
    rows = [Row(subject, case.title) for case in cases]
    for scale in (1,) if options.small else (1, 10):
        with BenchmarkInputs(work_directory, seed, scale, ALL_CASES, options.timeout) as inputs:
            for case, row in zip(cases, rows, strict=True):
                if size := inputs.get_case_size(case):
                    count, row.unit = size
                    row.counts.append(count)
                elif scale > 1:
                    continue
                row.costs.append(try_run_case(inputs, case, row))
                if case.peer and not options.no_peers:
                    row.peer = case.peer.name
                    row.peer_costs.append(try_run_case(inputs, case.peer, row))
    return rows


def choose_seed(work_directory: Path) -> int:
    """Return the seed of the latest run in `work_directory`, or a random one."""
    directories = sorted(work_directory.glob("seed-*"), key=os.path.getmtime)
    return int(directories[-1].name.removeprefix("seed-")) if directories else random.randrange(1000, 1_000_000)


def main() -> None:
    options = parse_arguments()
    start_time = time.perf_counter()
    load = os.getloadavg()[0]
    logging.disable(logging.WARNING)
    seed = choose_seed(options.work) if options.seed is None else options.seed
    work_directory = options.work.resolve() / f"seed-{seed}"
    work_directory.mkdir(parents=True, exist_ok=True)

    rows = []
    substrings = [text for text in options.only if text not in SUBJECTS]
    for subject, cases in SUBJECTS.items():
        runs_all = not options.only or subject in options.only
        if selected_cases := [case for case in cases if runs_all or any(text in case.title for text in substrings)]:
            rows += run_subject(subject, selected_cases, work_directory, seed, options)
    if not rows:
        sys.exit(f"no case matches {' or '.join(options.only)}: the subjects are {', '.join(SUBJECTS)}")

    machine = f"{get_cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
    minutes = round((time.perf_counter() - start_time) / 60, 1)
    if options.json:
        metadata = {"generated": True, "seed": seed, "machine": machine, "load": load, "minutes": minutes}
        print(json.dumps(metadata | {"rows": list(map(asdict, rows))}))
    else:
        print(f"All inputs are generated, from seed {seed}. The run took {minutes} minutes on {machine},")
        print(f"and began at a load of {load:.1f}.\n{format_markdown(rows)}")
    sys.exit(any(row.failures for row in rows))


if __name__ == "__main__":
    main()
