"""`skymend bootstrap`, `train`, `predict`, `segment`, `evaluate`, `adapt` and `explain`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from skymend.cli.commands.options import (
    BackboneName,
    CellBackboneName,
    ModelFile,
    ModelOut,
    PaperRule,
    Preset,
    Thresholds,
    TileMetres,
)
from skymend.cli.terminal import AsJson, print_json, print_table, show_progress

app = typer.Typer()

_CONDITION_NAMES = {True: "damaged", False: "intact", None: None}
_DATA_HELP = (
    "Labelled directories: DATA/<object>/x.jpg, DATA/<object>/intact|damaged/x.jpg, "
    "or scenes with x.objects.png, boxes.json or clicks.json."
)


@app.command("bootstrap", epilog="Example: skymend bootstrap photos --out site.model")
def bootstrap_model(
    sources: Annotated[list[Path], typer.Argument(help="Photos, videos, orthophotos, or directories of them.")],
    out: ModelOut,
    objects: Annotated[
        list[str] | None,
        typer.Option(
            "--object",
            help="Also find this object, besides roof, road and lawn: NAME, or NAME=DESCRIPTION. Repeat it for more.",
        ),
    ] = None,
    vision_language_model: Annotated[
        Path | None, typer.Option(help="A directory with SigLIP's weights. Default: downloaded once.")
    ] = None,
    backbone: BackboneName = None,
    cell_backbone: CellBackboneName = None,
    seed: Annotated[int, typer.Option(min=0, help="The random seed of training.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Make a model from footage that has no labels."""
    from skymend.api.bootstrapping import bootstrap
    from skymend_common.model.recipe import Recipe

    recipe = Recipe.preset("fast", backbone=backbone, surfaces=cell_backbone and {"backbone": cell_backbone}, seed=seed)
    with show_progress() as progress:
        model = bootstrap(
            sources,
            out,
            objects=objects or (),
            vision_language_model=vision_language_model,
            recipe=recipe,
            progress=progress,
        )
    frame_count, fractions, methods = (model.metrics[key] for key in ("frames", "fractions", "methods"))
    if as_json:
        print_json(
            {"model": out, "objects": model.objects, "frames": frame_count, "fractions": fractions, "methods": methods}
        )
        return
    rows = ((name, _format_percent(fractions[name]), ", ".join(methods[name]) or None) for name in model.objects)
    print_table(("Object", "Of the footage", "Inspected for"), rows)
    print(f"Wrote {out}, from {frame_count} frames and no labels, so check its list in `skymend review`.")
    print(f"Next: {shlex.join(['skymend', 'inspect', str(out), str(sources[0]), '--out', 'flight'])}")


@app.command("train", epilog="Example: skymend train roofs roads --out site.model")
def train_model(
    data: Annotated[list[Path], typer.Argument(help=_DATA_HELP)],
    out: ModelOut,
    preset: Preset = "fast",
    backbone: BackboneName = None,
    cell_backbone: CellBackboneName = None,
    tile_m: TileMetres = None,
    seed: Annotated[int, typer.Option(min=0, help="The random seed of training.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Train a model at one site, with no server."""
    from skymend.api.learning import train
    from skymend_common.model.recipe import Recipe

    surfaces = cell_backbone and {"backbone": cell_backbone}
    recipe = Recipe.preset(preset, backbone=backbone, surfaces=surfaces, tile_m=tile_m, seed=seed)
    with show_progress() as progress:
        model = train(data, out, recipe=recipe, progress=progress)
    image_counts = model.metrics["pictures"]
    if as_json:
        print_json({"model": out, "objects": model.objects, "pictures": image_counts})
        return
    print(f"Wrote {out}, which knows {', '.join(model.objects)} from {sum(image_counts.values())} images.")
    if unclassified_objects := [name for name in model.objects if name not in model.head.damage_objects]:
        print(
            f"It gives no damage verdict for {', '.join(unclassified_objects)}: "
            "that needs intact and damaged directories."
        )
    print(f"Score it on other images with: skymend evaluate {out} DATA")


@app.command("predict", epilog="Example: skymend predict town.model photos --masks masks --json")
def predict_images(
    model: ModelFile,
    paths: Annotated[list[Path], typer.Argument(help="Images, or directories of images.")],
    masks: Annotated[
        Path | None, typer.Option(help="Write <stem>.mask.png for each image into this directory.")
    ] = None,
    paper_rule: PaperRule = False,
    threshold: Thresholds = None,
    as_json: AsJson = False,
) -> None:
    """Name the object in each image, and classify and measure its damage."""
    from skymend.api.learning import predict

    with show_progress() as progress:
        thresholds = threshold or ([] if paper_rule else None)
        predictions = predict(model, paths, masks=masks, thresholds=thresholds, progress=progress)
    if as_json:
        for prediction in predictions:
            print_json(asdict(prediction))
        return
    rows = (
        (
            prediction.path,
            prediction.object,
            _CONDITION_NAMES[prediction.damaged],
            _format_percent(prediction.damage_probability),
            _format_percent(prediction.damage_ratio),
            prediction.grade,
        )
        for prediction in predictions
    )
    print_table(("Image", "Object", "Verdict", "Damage probability", "Damaged area", "Grade"), rows)


@app.command("segment", epilog="Example: skymend segment town.model photos --out surfaces")
def segment_images(
    model: ModelFile,
    paths: Annotated[list[Path], typer.Argument(help="Images, or directories of images.")],
    out: Annotated[Path, typer.Option(help="The directory for <stem>.objects.png, objects.json and the overlays.")],
    as_json: AsJson = False,
) -> None:
    """Name the object at every pixel of each image."""
    from skymend.api.learning import segment

    with show_progress() as progress:
        segmentations = segment(model, paths, out, progress=progress)
    if as_json:
        for segmentation in segmentations:
            print_json(asdict(segmentation))
        return
    rows = ((result.path, *map(_format_percent, result.fractions.values())) for result in segmentations)
    print_table(("Image", *segmentations[0].fractions), rows)
    print(f"Wrote the index masks and objects.json to {out}. Look at {segmentations[0].overlay}.")


@app.command("evaluate", epilog="Example: skymend evaluate town.model roofs/test --out scores")
def evaluate_model(
    model: ModelFile,
    data: Annotated[list[Path], typer.Argument(help=_DATA_HELP)],
    plots: Annotated[
        Path | None,
        typer.Option("--out", "--plots", help="Draw confusion matrices and training curves into this directory."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on labelled images. Unknown, a wrong object and no verdict all count as errors."""
    from skymend.api.learning import evaluate

    with show_progress() as progress:
        scores = evaluate(model, data, plots=plots, progress=progress)
    if as_json:
        print_json(scores)
    else:
        _print_scores(scores)


def _print_scores(scores: dict[str, Any]) -> None:
    matrix = scores["confusion"]
    rows = zip(matrix["truth"], matrix["counts"], strict=True)
    header = ("True \\ predicted", *matrix["predicted"], "Recall")
    print_table(header, ((label, *counts, _format_percent(scores["recall"][label])) for label, counts in rows))
    print(f"Balanced accuracy {_format_percent(scores['balanced_accuracy'])} on {scores['pictures']} images.")
    print(
        f"Objects alone {_format_percent(scores['object_balanced_accuracy'])}; "
        f"unknown {_format_percent(scores['unknown_share'])}."
    )
    if scores["calibration_error"] is not None:
        print(f"Calibration error of the damage probability {scores['calibration_error']:.3f}.")
    for name, mask_scores in scores["masks"].items():
        print(
            f"Masks of {name}: pixel F1 {_format_percent(mask_scores['f1'])}, "
            f"ratio error {100 * mask_scores['ratio_error']:.2f} points."
        )
    if scene_scores := scores.get("scenes"):
        print()
        print_table(("Object", "IoU"), ((name, _format_percent(iou)) for name, iou in scene_scores["iou"].items()))
        print(
            f"Mean IoU {_format_percent(scene_scores['mean_iou'])} over the labelled pixels of {scene_scores['count']} "
            "scenes. Above, each region of a scene counts as one image."
        )
    plots = scores.get("plots")
    print(f"Drew {', '.join(plots)}." if plots else "Add --out DIR to draw the matrices and the training curves.")


@app.command("adapt", epilog="Example: skymend adapt town.model solar-panels --out town2.model")
def adapt_model(
    model: ModelFile,
    out: ModelOut,
    data: Annotated[list[Path] | None, typer.Argument(help=_DATA_HELP)] = None,
    keep: Annotated[Path | None, typer.Option(help="An older adapted model, whose support set carries over.")] = None,
    as_json: AsJson = False,
) -> None:
    """Adapt a model to a new object, damage type or site from a few images, on this device."""
    from skymend.api.learning import adapt

    with show_progress() as progress:
        adapted_model = adapt(model, data or [], out, keep=keep, progress=progress)
    support_size = len(adapted_model.lessons.labels) if adapted_model.lessons else 0
    if as_json:
        print_json({"model": out, "objects": adapted_model.objects, "local_pictures": support_size})
    else:
        print(
            f"Wrote {out}, which knows {', '.join(adapted_model.objects)}, "
            f"with {support_size} support images from this device."
        )


@app.command("explain", epilog="Example: skymend explain town.model roof.jpg --data roofs")
def explain_prediction(
    model: ModelFile,
    image: Annotated[Path, typer.Argument(help="One image.")],
    data: Annotated[list[Path] | None, typer.Option(help="A labelled directory to find the nearest images in.")] = None,
    out: Annotated[Path | None, typer.Option(help="The directory for the page.  [default: <stem>-explained]")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what drove an image's verdict, its mask, and the local images most similar to it."""
    from skymend.api.learning import explain

    out = out or Path(f"{image.stem}-explained")
    with show_progress() as progress:
        explanation = explain(model, image, data=data or [], out=out, progress=progress)
    if as_json:
        print_json(asdict(explanation) | {"page": out / "explanation.html", "overlay": out / "overlay.png"})
        return
    prediction = explanation.prediction
    probability = _format_percent(prediction.damage_probability)
    condition = f"{_CONDITION_NAMES[prediction.damaged]}, with a damage probability of {probability}"
    print(f"{image}: {prediction.object}, {'with no damage verdict' if prediction.damaged is None else condition}.")
    if explanation.contributions:
        print("What drove the verdict, in log odds; a positive term speaks for damage:")
        rule_texts = {f"Rule {rule.name}": f"strength {rule.strength:.2f}  {rule}" for rule in explanation.rules}
        for contribution in explanation.contributions:
            print(f"  {contribution.log_odds:+6.2f}  {rule_texts.get(contribution.name, contribution.name)}")
        print(f"  {explanation.log_odds:+6.2f}  Total, which is {probability}")
    hint = "No local image resembles it." if data else "Add --data DATA to see the nearest local images."
    print("Nearest local images:" if explanation.neighbours else hint)
    for neighbour in explanation.neighbours:
        region = f"  {list(neighbour.region)}" if neighbour.region else ""
        print(f"  similarity {neighbour.likeness:.2f}  {neighbour.label}  {neighbour.path}{region}")
    print(f"The mask is in {out / 'overlay.png'}, and all of this in {out / 'explanation.html'}.")


def _format_percent(fraction: float | None) -> str | None:
    return None if fraction is None else f"{fraction:.1%}"
