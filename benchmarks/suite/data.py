"""Labels from other tools, and a public data set from a saved archive."""

import zipfile

from benchmarks.data_import import export
from benchmarks.suite.cases import Call, Command, Python
from benchmarks.suite.inputs import cached_input
from skymend.town import Town, write_labelled
from skymend_client.training.dataset import scan


@cached_input((50, "images"))
def make_cracks(inputs, path):
    town = Town.generate(inputs.seed, defects_per_block=10)
    write_labelled(town, path, 50 * inputs.scale, objects=["road"], seed=inputs.seed, tile_px=480)


@cached_input("cracks")
def make_exports(inputs, path):
    path.mkdir()
    export([example for example in scan([inputs["cracks"]]) if example.mask], path)


@cached_input("cracks", ".zip")
def make_archive(inputs, path):
    """The layout is that of the published lawn-cover archive."""
    with zipfile.ZipFile(path, "w") as file:
        for file_path in inputs["cracks"].glob("road/damaged/*"):
            file.write(file_path, f"train/{file_path.name.replace('.mask.', '_mask.')}")


_PEER = "pycocotools"
CASES = [
    Command(
        "data import $exports/coco --object road --out $out",
        peer=Python("-m benchmarks.suite.coco_masks $exports/coco $out", name=_PEER),
    ),
    Command("data import $exports/yolo --object road --out $out"),
    Command("data import $exports/labelme --object road --out $out"),
    Call(
        "skymend.import_data($exports / 'coco', $out, object='road')",
        peer=Call("benchmarks.suite.coco_masks.convert_export($exports / 'coco', $out)", name=_PEER),
    ),
    Command("data fetch lawn-cover --archive $archive --out $out"),
    Call("skymend.fetch_data('lawn-cover', $out, archive=$archive)"),
    Call("skymend.public_sets()"),
]
