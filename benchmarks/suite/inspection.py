"""Flights over a generated town with ten defects per block, and their review."""

import skymend.town as generated
from benchmarks.suite.cases import Call, Command, Page, Python
from benchmarks.suite.inputs import cached_input, per_case_input, shared_input

_REVIEW = Command("review $inspection --labels $out --no-browser", ready_pattern="^http")
_LABEL = Command("review $photos --labels $out --no-browser", ready_pattern="^http")
_REPLAY = Command("inspect $model $video --replay --port 0 --out $out", ready_pattern="gRPC at")
_PEERS = "-m benchmarks.inspection.peers"


@shared_input((2, "town blocks"))
def make_town(inputs, path):
    return generated.Town.generate(inputs.seed, blocks=(2, 1) if inputs.scale == 1 else (5, 4), defects_per_block=10)


@cached_input("town", ".mp4")
def make_video(inputs, path):
    generated.write_video(inputs["town"], generated.survey(inputs["town"], rate_hz=5), path)


@cached_input("town")
def make_photos(inputs, path):
    generated.write_photos(inputs["town"], generated.survey(inputs["town"], rate_hz=0.4), path)


@cached_input("town", ".tif")
def make_orthophoto(inputs, path):
    """Taken later, when half of the defects are repaired."""
    generated.write_orthophoto(inputs["town"].repaired(inputs["town"].defects[::2]), path)


@cached_input((12, "frames"), ".mp4")
def make_clip(inputs, path):
    poses = generated.survey(town := generated.Town.generate(inputs.seed, blocks=(2, 1)), rate_hz=30)
    generated.write_video(town, poses[: 12 * inputs.scale], path, generated.Camera(1920, 1080))


@cached_input(suffix=".onnx")
def make_dense_peer(inputs, path):
    inputs.run_case(Python(f"{_PEERS} export {str(path)!r}"))


@per_case_input("inspection")
def make_review_url(inputs, path):
    return inputs.start_service(_REVIEW)


@per_case_input("photos")
def make_labelling_url(inputs, path):
    return inputs.start_service(_LABEL)


@per_case_input("video")
def make_results_address(inputs, path):
    return inputs.start_service(_REPLAY).split()[-1]


CASES = [
    Command(
        "inspect $model $clip --every-frame --out $out",
        peer=Python(f"{_PEERS} run $clip $dense_peer", name="LR-ASPP in ONNX Runtime"),
    ),
    Command("inspect $model $video --out $out", output_name="inspection"),
    Command("inspect $model $orthophoto --out $out", output_name="later_inspection"),
    Call("skymend.inspect($model, $photos, $out)"),
    Call("next(event for event in skymend.watch($results_address) if event.HasField('frame'))"),
    Command("report $inspection"),
    Call("skymend.report($inspection)"),
    Call("skymend.load_repair_plan($inspection)"),
    Page("$inspection/report.html", "#list tbody tr", name="Page: inspection report"),
    Command("compare $inspection $later_inspection --out $out", output_name="changes"),
    Call("skymend.compare($inspection, $later_inspection)"),
    Page("$changes/changes.html", "#list tbody tr", name="Page: changes"),
    _REVIEW,
    Call("with skymend.review($inspection, $out): pass"),
    Page("$review_url", "body:not([aria-busy]) #defect-id", name="Page: review of defects"),
    Page("$labelling_url", "body:not([aria-busy]) .tile", name="Page: labelling of raw photos"),
]
