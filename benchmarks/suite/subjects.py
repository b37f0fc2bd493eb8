"""Every case, by subject."""

from benchmarks.suite import data, fleet, inspection, learning, logs, mapping, start

SUBJECTS = {
    subject.__name__.rpartition(".")[2]: subject.CASES
    for subject in (start, learning, data, fleet, inspection, logs, mapping)
}
ALL_CASES = [variant for cases in SUBJECTS.values() for case in cases for variant in (case, case.peer) if variant]
"""Including the peers."""
