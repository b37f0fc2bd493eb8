import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Geod

from skymend_client.flight_logs.cleaning import clean_track
from skymend_client.flight_logs.flights import split_flights
from skymend_client.flight_logs.track import LogOptions, Track
from skymend_client.geometry.geodesy import LocalFrame


def make_eastward_track(count=200, origin=(47.0, 8.0), timed=True, **series):
    lat, lon = LocalFrame(*origin).to_degrees(np.column_stack([np.arange(count) * 5.0, np.zeros(count)]))
    return Track("log", "CSV", lat, lon, np.arange(count, dtype=float) if timed else None, **series)


@given(st.floats(-75, 75), st.floats(-180, 180), st.floats(-2000, 2000), st.floats(-2000, 2000))
def test_local_frame_matches_ellipsoid(lat, lon, east, north):
    frame = LocalFrame(lat, lon)
    position = frame.to_degrees(np.array([east, north]))
    assert abs(position[1]) <= 180
    assert frame.to_metres(*position) == pytest.approx([east, north], abs=1e-5)
    assert Geod(ellps="WGS84").inv(lon, lat, position[1], position[0])[2] == pytest.approx(
        np.hypot(east, north), 1e-3, 1e-3
    )


@given(st.sets(st.integers(0, 199), min_size=1, max_size=6), st.floats(0.02, 30), st.booleans())
def test_clean_drops_and_counts_jumps(glitch_indices, degrees, timed):
    track = make_eastward_track(timed=timed)
    track.lat[list(glitch_indices)] += degrees
    cleaned = clean_track(track, LogOptions())
    assert (cleaned.dropped_jumps, len(cleaned)) == (len(glitch_indices), 200 - len(glitch_indices))
    assert np.ptp(cleaned.lat) == 0


def test_clean_drops_null_island_but_not_equator():
    track = make_eastward_track(origin=(0.0, 30.0))
    track.lon[:3] = 0
    cleaned = clean_track(track, LogOptions())
    assert (cleaned.dropped_no_fix, len(cleaned)) == (3, 197)


def test_clean_handles_antimeridian():
    track = clean_track(make_eastward_track(origin=(-16.8, 179.995)), LogOptions())
    assert (len(track), len(split_flights(track))) == (200, 1)
    assert track.bbox[1] > 179.99 > -179.99 > track.bbox[3]


@pytest.mark.parametrize(
    "corrupt_clock",
    [lambda time: time // 10 * 10, lambda time: np.where(time == 50, 1e9, time), lambda time: time % 120],
    ids=["coarse", "outlier timestamp", "restarted"],
)
def test_clean_repairs_clock(corrupt_clock):
    track = make_eastward_track()
    track.time_s[:] = corrupt_clock(track.time_s)
    assert clean_track(track, LogOptions()).time_s == pytest.approx(np.arange(200))


def test_clean_reverses_newest_first_rows():
    assert (np.diff(clean_track(make_eastward_track().select(slice(None, None, -1)), LogOptions()).lon) > 0).all()


def test_split_flights_at_landing_not_low_pass():
    east_m = np.r_[np.zeros(10), np.arange(40), np.arange(40)[::-1]] * 5.0
    heights = np.r_[np.zeros(10), np.full(35, 20), np.zeros(10), np.full(35, 20)]
    lat, lon = LocalFrame(47, 8).to_degrees(np.column_stack([np.tile(east_m, 3), np.zeros(270)]))
    track = Track("log", "CSV", lat, lon, np.arange(270.0), height_m=np.tile(heights, 3))
    assert [flight.name for flight in split_flights(track)] == [f"log (flight {number})" for number in (1, 2, 3)]


def test_clean_masks_height_spike():
    track = make_eastward_track(height_m=np.where(np.arange(200) == 70, 6553.5, 30.0))
    assert clean_track(track, LogOptions()).max_height_m == 30
