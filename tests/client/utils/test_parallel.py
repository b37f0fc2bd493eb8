import pytest

from skymend_client.utils.parallel import MAX_PENDING_PER_THREAD, map_parallel
from skymend_common.utils.progress import no_op_progress


def test_map_parallel_keeps_order_and_reports_progress():
    reports = []
    results = map_parallel(lambda item: -item, range(20), "stage", lambda *report: reports.append(report), 3)
    assert list(results) == [-item for item in range(20)]
    assert reports == [("stage", count, 20) for count in range(1, 21)]


def test_map_parallel_bounds_look_ahead():
    started_items = []
    results = map_parallel(started_items.append, range(1000), "stage", no_op_progress, 2)
    for consumed_count, _ in enumerate(results, 1):
        assert len(started_items) <= consumed_count + 2 * MAX_PENDING_PER_THREAD


def test_map_parallel_stops_after_failure():
    started_items = []

    def raise_error(item):
        started_items.append(item)
        raise ValueError(item)

    with pytest.raises(ValueError, match=r"^0$"):
        list(map_parallel(raise_error, range(1000), "stage", no_op_progress, 2))
    assert len(started_items) <= 2 * MAX_PENDING_PER_THREAD
