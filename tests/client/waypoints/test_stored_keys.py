"""Snapshots of the keys in the files of a route, as version 0.2.0 wrote them."""

import json

import numpy as np

from skymend.town.flights import FlightProfile, generate_flights
from skymend_client.waypoints.options import PlanOptions
from skymend_client.waypoints.outputs import write_plan
from skymend_client.waypoints.planner import plan_route


def test_route_files_keep_their_keys(tmp_path):
    profile = FlightProfile(fix_count=300, excursion_count=0)
    flights = generate_flights(np.array([(0, 0), (100, 0), (100, 50)]), flight_count=1, profile=profile)
    write_plan(plan_route(flights, PlanOptions()), tmp_path)

    summary = json.loads((tmp_path / "summary.json").read_text())
    assert " ".join(summary) == (
        "format method flights positions rejected_m candidates route_length_m tolerance_m heights_above min_height_m "
        "max_height_m speed_m_s battery_percent_a_minute mission_items sorties notes files"
    )
    assert " ".join(summary["sorties"][0]) == "name items length_m duration_s battery_percent targets"
    property_keys = {
        path.stem: {" ".join(feature["properties"]) for feature in json.loads(path.read_text())["features"]}
        for path in tmp_path.glob("*.geojson")
    }
    assert property_keys == {
        "candidates": {"height_m heights_above"},
        "route": {"tolerance_m heights_above"},
        "flights": {"kind name"},
        "mission": {"name heights_above", "order name height_m"},
    }
