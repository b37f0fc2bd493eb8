"""Snapshots of every key and column that an inspection stores or exports. Those of release 0.2.0 come first."""

import json
import shutil

import numpy as np
import pytest
import shapely

from skymend.api.inspection import compare
from skymend_client.geometry.geojson import build_feature, format_feature_collection, format_polygon_collection
from skymend_client.inspection.results.record import Asset, Building, InspectionOptions, Measurement, Region, UnitPrice
from skymend_client.inspection.results.storage import load_inspection, save_inspection, save_review
from tests.support.painted_scenes import read_csv_rows

INSPECTION_KEYS = (
    "version,source,model,objects,judged,created,flown,complete,interrupted,media,origin,frames_read,frames_analysed,"
    "fleeting,seconds,notes,path_m,regions,views,defects,assessed_fraction,model_digest,options,buildings,assets,"
    "prices,currency,suppressed,previous,footage"
)
DEFECT_KEYS = (
    "id,object,grade,damage_ratio,confidence,outline,picture,mask,outlined,sightings,uncertainty_m,height_m,"
    "slope_factor,review,mask_reviewed,grade_reviewed,label_key,suspected,whole_building,learned_type,"
    "reviewed_type,reviewed_severity,measurement,damage_type,severity,asset_id,chainage_m,cost"
)
IMAGE_KEYS = "path,size,to_plane,located,frame,time_s,box_px,tile_px,uncertainty_m"
DEFECT_COLUMNS = (
    "id,object,grade,damage_ratio,confidence,area_m2,latitude,longitude,position_uncertainty_m,height_m,area_px,x_px,"
    "y_px,frame,time_s,sightings,review,picture,asset_id,damage_type,severity,length_m,width_m,repair_area_m2,"
    "chainage_m,cost,length_px,width_px,suspected,rank"
)
ASSET_COLUMNS = (
    "asset_id,kind,rank,condition,rating,severity,area_m2,assessed_fraction,damaged_fraction,defects,suspected_defects,"
    "crack_length_m,repair_area_m2,cost,unpriced_defects,length_m,start_m,end_m,latitude,longitude,area_px,imported,"
    "defect_ids"
)
CHANGE_COLUMNS = (
    "status,object,area_before_m2,area_after_m2,grade_before,grade_after,latitude,longitude,position_uncertainty_m,"
    "id_before,id_after,damage_type,severity_before,severity_after,suspected,reason"
)


@pytest.fixture
def flight(painted_flight, tmp_path):
    return shutil.copytree(painted_flight, tmp_path / "flight")


def read_export_columns(path_stem):
    """Return the comma-joined columns of a CSV export, and the properties of the GeoJSON beside it."""
    feature = json.loads(path_stem.with_suffix(".geojson").read_text())["features"][0]
    return ",".join(read_csv_rows(path_stem.with_suffix(".csv"))[0]), ",".join(feature["properties"])


def test_inspection_json_keys(flight):
    region = Region(name="a", outline=shapely.box(9, 48, 10, 49))
    save_inspection(flight, load_inspection(flight).model_copy(update={"regions": (region,)}))
    document = json.loads((flight / "inspection.json").read_text())
    assert ",".join(document) == INSPECTION_KEYS
    assert ",".join(document["defects"][0]) == DEFECT_KEYS
    assert ",".join(document["defects"][0]["picture"]) == ",".join(document["views"][0]) == IMAGE_KEYS
    assert ",".join(document["regions"][0]) == "name,outline"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            Measurement,
            "mask,object,pattern,centre_line,width,min_width,affected_area,branch_fraction,loop_count,direction_deg,"
            "road_direction_deg",
        ),
        (Building, "object,outline,located,sightings,listed"),
        (Asset, "id,kind,outline,located,assessed_fraction,imported,centre_line,chainages_m,length_m"),
        (UnitPrice, "name,severity,unit,price"),
        (
            InspectionOptions,
            "log,offset_s,log_options,regions,site_map,every_frame,tile_m,grid,thresholds,focal_35mm,pitch_deg,"
            "height_m,fixed_camera,assets,asset_id_field,section_length_m,prices",
        ),
    ],
)
def test_nested_record_keys(record, expected):
    assert ",".join(field.alias for field in record.model_fields.values()) == expected


def test_review_log_keys(flight):
    defect = load_inspection(flight).defects[0]
    save_review(flight, defect.id, defect)
    entry = json.loads((flight / "review.jsonl").read_text())
    assert ",".join(entry) == "id,defect"
    assert ",".join(entry["defect"]) == DEFECT_KEYS


def test_coverage_array_names(painted_flight):
    with np.load(painted_flight / load_inspection(painted_flight).media / "coverage.npz") as arrays:
        assert ",".join(arrays) == "located,cell,tile,frame,names,indices,objects,green,detail"


def test_export_columns(painted_flight, tmp_path):
    assert read_export_columns(painted_flight / "defects") == (DEFECT_COLUMNS, DEFECT_COLUMNS)
    assert read_export_columns(painted_flight / "assets") == (ASSET_COLUMNS, ASSET_COLUMNS)
    compare(painted_flight, painted_flight, tmp_path)
    assert read_export_columns(tmp_path / "changes") == (CHANGE_COLUMNS, CHANGE_COLUMNS)
    rows = read_csv_rows(painted_flight / "regions.csv")
    assert ",".join(rows[0]) == "region,measure,object,value,low_95,high_95,seen_m2,defects"
    assert ",".join(row["measure"] for row in rows) == (
        "greening_rate,damage_ratio,grade_1_share,grade_2_share,grade_3_share,grade_4_share,assessed_fraction"
    )


def test_geojson_layouts():
    features = [build_feature("Point", [9.5, 48], name="a"), build_feature("Point", None)]
    assert format_feature_collection(features) == (
        '{"type": "FeatureCollection", "features": ['
        '{"type": "Feature", "geometry": {"type": "Point", "coordinates": [9.5, 48]}, "properties": {"name": "a"}}, '
        '{"type": "Feature", "geometry": null, "properties": {}}]}\n'
    )
    assert format_polygon_collection([{"id": 1}, {"id": 2}], [None, None]) == (
        '{"type": "FeatureCollection", "features": [\n'
        '{"type": "Feature", "properties": {"id": 1}, "geometry": null},\n'
        '{"type": "Feature", "properties": {"id": 2}, "geometry": null}\n'
        "]}\n"
    )
