import math

import pytest

from skymend_client.sources.frame import Rig, Source
from skymend_client.sources.live.stream import Live
from skymend_client.sources.tiling import Tiling
from tests.support.errors import raises_error


def test_clear_position_warnings_ignores_wording():
    source = Source(quiet=True)
    source.add_position_warning("The log has no heading.")
    source.add_warning("assumed.mp4 is truncated.")
    source.clear_position_warnings()
    assert source.warnings == ["assumed.mp4 is truncated."]


@pytest.mark.parametrize(
    ("options_type", "arguments", "option", "value"),
    [
        (Rig, {"focal_35mm": 7.9}, "--focal-length", 7.9),
        (Rig, {"pitch_deg": math.nan}, "--pitch", "nan"),
        (Rig, {"height_m": math.inf}, "--height", "inf"),
        (Live, {"duration_s": 0}, "--duration", "got 0"),
        (Live, {"duration_s": math.nan}, "--duration", "nan"),
        (Live, {"port": 65536}, "--port", 65536),
        (Tiling, {"tile_px": 96, "grid": (4, 25)}, "--grid", 25),
    ],
)
def test_options_reject_out_of_range_value(options_type, arguments, option, value):
    with raises_error("option_out_of_range", option, value):
        options_type(**arguments)


def test_options_accept_inclusive_bounds():
    assert Rig(8, 90, 1.5).height_m == 1.5
    assert Live(delay_s=5, port=0).port == 0
