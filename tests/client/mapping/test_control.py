import os
import random
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skymend_client.mapping.inputs.control import MAX_CONTROL_FILE_BYTES, read_control_points
from skymend_common.utils.errors import InputError
from tests.support.errors import raises_error


@given(
    st.sampled_from([(" ", "."), ("\t", "."), (",", "."), (", ", "."), (";", ","), ("\t", ",")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["EPSG:32632", "wgs84 utm 32n", "+proj=utm +zone=32 +datum=WGS84"]),
    st.sampled_from(["", "geo_x geo_y geo_z im_x im_y image\r\n", "\r\n# surveyed in June\r\n", "x,y,z\r\nm,m,m\r\n"]),
)
def test_read_control_points_accepts_dialects(tmp_path_factory, separators, encoding, crs, header):
    delimiter, decimal_separator = separators
    numbers = delimiter.join(["500000.5", "5316000.25", "420.5", "10", "20.5"]).replace(".", decimal_separator)
    lines = (delimiter.join([numbers, name, "gate\r\n"]) for name in ("a 1.JPG", "b.jpg"))
    path = tmp_path_factory.mktemp("control") / "gcp.txt"
    path.write_bytes(f"{crs}\r\n{header}{''.join(lines)}".encode(encoding))
    (point,) = read_control_points(path)
    assert (point.name, point.altitude_m, point.marks) == ("gate", 420.5, {"a 1.JPG": (10.5, 21), "b.jpg": (10.5, 21)})
    assert (point.lat, point.lon) == pytest.approx((47.998, 9), abs=1e-3)


@pytest.mark.parametrize(
    ("text", "code", "location"),
    [
        ("", "control_no_points", "gcp.txt"),
        ("1 2 3 4 5 a.jpg\n1 2 3 4 5 b.jpg", "control_invalid_crs", "gcp.txt"),
        ("EPSG:32632\n1 2 3 4 a.jpg", "control_invalid_line", "line 2"),
        ("EPSG:32632\nnan 2 3 4 5 a.jpg", "control_invalid_line", "line 2"),
        ("EPSG:32632\n#REF!,5316000,420,4,5,a.jpg", "control_invalid_line", "line 2"),
        ("EPSG:32632\n500 000;5 316 000;420;4;5;a.jpg", "control_too_many_numbers", "line 2"),
        ("Amersfoor\n1 2 3 4 5 a.jpg", "control_invalid_crs", "gcp.txt"),
        ("EPSG:5773\n1 2 3 4 5 a.jpg", "control_invalid_crs", "gcp.txt"),
        ("EPSG:4326\n47 120 3 4 5 a.jpg", "control_position_out_of_range", "line 2"),
    ],
)
def test_read_control_points_rejects_invalid_file(tmp_path, text, code, location):
    (tmp_path / "gcp.txt").write_text(text)
    with raises_error(code, location, error_type=InputError):
        read_control_points(tmp_path / "gcp.txt")


def test_read_control_points_rejects_huge_file_unread(tmp_path):
    (tmp_path / "gcp.txt").touch()
    os.truncate(tmp_path / "gcp.txt", 4096 * MAX_CONTROL_FILE_BYTES)
    with raises_error("control_file_too_large", "gcp.txt", error_type=InputError):
        read_control_points(tmp_path / "gcp.txt")


def test_read_control_points_survives_fuzzing(tmp_path):
    # The first line is not mutated, since PROJ is slow to reject a name.
    header = b"EPSG:32632\n"
    trial_count = 300
    tokens = [b"", b" ", b",", b";", b"\n", b"\0", b"\xff", b'"', b"-", b"e99", b"nan", b"#", b"+", b"4", b":", b"{"]
    rng = random.Random(0)
    point_count = 0
    for _ in range(trial_count):
        content = bytearray(header + b"\n".join([b"500000.5 5316000 420 10 20 a.jpg gate"] * 2))
        for offset in rng.choices(range(len(header), len(content)), k=rng.randint(1, 3)):
            content[offset : offset + rng.randint(0, 3)] = rng.choice(tokens)
        (tmp_path / "gcp.txt").write_bytes(content)
        with suppress(InputError):
            for point in read_control_points(tmp_path / "gcp.txt"):
                point_count += 1
                assert np.isfinite([(point.lat, point.lon), *point.marks.values()]).all()
    assert point_count > trial_count / 10
