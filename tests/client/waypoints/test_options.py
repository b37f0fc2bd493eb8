import math
from dataclasses import replace

import pytest

from skymend_client.waypoints.options import PlanOptions
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error


@pytest.mark.parametrize(
    ("field", "option", "minimum", "maximum"),
    [
        ("cell_m", "--cell", 0.5, 100),
        ("tolerance_m", "--tolerance", 0.1, 20),
        ("height_m", "--height", 2, 1500),
        ("speed_m_s", "--speed", 0.5, 30),
        ("reach_m", "--reach", 0, 10_000),
        ("drones", "--drones", 1, 50),
        ("charge_percent", "--charge", 1, 100),
        ("reserve_percent", "--reserve", 0, 90),
        ("endurance_min", "--endurance", 0.5, 1440),
        ("max_items", "--max-items", 8, 65_535),
        ("dense_steps", "--steps", 1, 10**6),
        ("seed", "--seed", 0, 2**32),
    ],
)
def test_plan_options_ranges(field, option, minimum, maximum):
    options = PlanOptions(reserve_percent=0)
    for value in (minimum, maximum):
        assert getattr(replace(options, **{field: value}), field) is value
    for value in (minimum - 0.01, maximum + 1, math.nan, math.inf):
        with raises_error("option_out_of_range", option, minimum, f"{maximum:g}", value, error_type=InputError):
            replace(options, **{field: value})


@pytest.mark.parametrize(
    ("arguments", "code", "value"),
    [
        ({"method": "median"}, "plan_method_unknown", "median"),
        ({"charge_percent": 15}, "plan_reserve_exceeds_charge", 15),
        ({"via": ((48, 9),), "land_at_end": True}, "plan_landing_with_targets", "--land-at-end"),
        ({"via": ((48, 9),) * 1001}, "plan_too_many_targets", 1001),
        ({"via": ((120, 9),)}, "plan_position_invalid", "120,9"),
    ],
)
def test_plan_options_reject_invalid_values(arguments, code, value):
    with raises_error(code, value, error_type=InputError):
        PlanOptions(**arguments)
