"""Training and inference at one site, on generated tiles of 160 px."""

from benchmarks.suite.cases import Call, Command, Page, Python
from benchmarks.suite.inputs import cached_input, shared_input
from skymend.town import Pose, Town, write_labelled, write_photos
from tests.support.ground_truth import get_town_model


@shared_input()
def make_model(inputs, path):
    return get_town_model(inputs.work_directory)


@cached_input((70, "images"))
def make_masked(inputs, path):
    write_labelled(Town.generate(inputs.seed), path, 10 * inputs.scale, seed=inputs.seed)


@cached_input((70, "images"))
def make_labelled(inputs, path):
    write_labelled(Town.generate(inputs.seed + 1), path, 10 * inputs.scale, masks=False, seed=inputs.seed)


@cached_input((5, "images"))
def make_support(inputs, path):
    write_labelled(Town.generate(inputs.seed, solar=True), path, 5 * inputs.scale, objects=["solar"], seed=inputs.seed)


@cached_input((4, "photos"))
def make_unlabelled(inputs, path):
    count = 4 * inputs.scale
    write_photos(
        Town.generate(inputs.seed), [Pose(index, 20 + 40 * index / count, 24, 40, 90) for index in range(count)], path
    )


@shared_input()
def make_image(inputs, path):
    return min(inputs["masked"].glob("roof/damaged/*.jpg"))


_PEER = "timm and scikit-learn"
_TRAIN = Python("-m benchmarks.suite.linear_probe train $labelled $out", name=_PEER, output_name="probe")
CASES = [
    Command("bootstrap $unlabelled --out $out"),
    Call("skymend.bootstrap($unlabelled, $out)"),
    Command("train $labelled --out $out", peer=_TRAIN),
    Command("train $masked --out $out"),
    Call(
        "skymend.train($labelled, $out)",
        peer=Call("benchmarks.suite.linear_probe.train_probe($labelled, $out)", name=_PEER),
    ),
    Command(
        "predict $model $labelled", peer=Python("-m benchmarks.suite.linear_probe predict $probe $labelled", name=_PEER)
    ),
    Call(
        "skymend.predict($model, $labelled)",
        peer=Call("benchmarks.suite.linear_probe.predict_labels($probe, $labelled)", name=_PEER),
    ),
    Command("segment $model $support --out $out"),
    Call("skymend.segment($model, $support, $out)"),
    Command("evaluate $model $masked --plots $out"),
    Call(
        "skymend.evaluate($model, $labelled)",
        peer=Call("benchmarks.suite.linear_probe.evaluate_probe($probe, $labelled)", name=_PEER),
    ),
    Command("adapt $model $support --out $out"),
    Call("skymend.adapt($model, $support, $out)"),
    Command("explain $model $image --data $labelled --out $out", output_name="explanation"),
    Call("skymend.explain($model, $image, data=$labelled)"),
    Page("$explanation/explanation.html", ".overlay", name="Page: explanation"),
    Call("skymend.Model.load($model).save($out)"),
]
