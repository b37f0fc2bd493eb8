"""`skymend data`: create labelled directories."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from skymend.cli.terminal import AsJson, print_json, print_table, show_progress
from skymend_common.utils.errors import InputError

app = typer.Typer(
    help="Import labels from other tools, or fetch a public data set.",
    epilog="Example: skymend data import export.zip --object road --out data",
    no_args_is_help=True,
)


@app.command("import", epilog="Example: skymend data import export.zip --object road --map car=ignore --out data")
def import_annotations(
    source: Annotated[
        Path, typer.Argument(help="The export: a directory, a zip archive, a JSON or XML file, a data.yaml.")
    ],
    out: Annotated[Path, typer.Option(help="The new labelled directory.")],
    default_object: Annotated[
        str | None, typer.Option("--object", help="What the images show, where the labels mark damage on it.")
    ] = None,
    label_mappings: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="LABEL=MEANING",
            help="What a label stands for: OBJECT, OBJECT/intact, OBJECT/damaged, damage, damage:OBJECT or ignore.",
        ),
    ] = None,
    as_objects: Annotated[bool, typer.Option("--as-objects", help="Read unfamiliar labels as objects.")] = False,
    image_directory: Annotated[
        Path | None, typer.Option("--pictures", help="The image directory, if it is outside the export.")
    ] = None,
    tile: Annotated[
        int | None, typer.Option(metavar="PX", help="Cut images into tiles of about this side, in pixels.")
    ] = None,
    fill_boxes: Annotated[bool, typer.Option("--fill-boxes", help="Count all of a damage box as damaged.")] = False,
    as_json: AsJson = False,
) -> None:
    """Turn an export into a labelled directory: COCO, YOLO, DOTA, LabelMe, VOC, CVAT, Label Studio or masks."""
    from skymend.api.data import import_data

    if invalid_pairs := [pair for pair in label_mappings or () if "=" not in pair]:
        raise InputError(
            f"--map {invalid_pairs[0]} must be LABEL=MEANING, such as --map {invalid_pairs[0]}=damage",
            code="import_invalid_map_option",
        )
    with show_progress() as progress:
        result = import_data(
            source,
            out,
            object=default_object,
            meanings=dict(pair.rpartition("=")[::2] for pair in label_mappings or ()),
            as_objects=as_objects,
            pictures=image_directory,
            tile_px=tile,
            fill_boxes=fill_boxes,
            progress=progress,
        )
    if as_json:
        return print_json({"out": out, **asdict(result)})
    print_table((f"{result.format} label", "Read as"), result.labels.items())
    print_table(("Directory", "Images"), result.pictures.items())
    print(
        f"Wrote {sum(result.pictures.values())} images and {result.masks} masks to {out};"
        f" skipped {len(result.skipped)}."
    )
    print(_format_next_step(out))
    return None


@app.command("fetch", epilog="Example: skymend data fetch lawn-cover --out lawn-cover")
def fetch_dataset(
    name: Annotated[str | None, typer.Argument(help="The data set. Leave it out to list them.")] = None,
    out: Annotated[Path | None, typer.Option(help="The new directory.  [default: the data set's name]")] = None,
    archive: Annotated[
        str | None, typer.Option(metavar="URL|FILE", help="A mirror or a saved copy of the publisher's archive.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Download a public data set from its publisher, with its credit and licence."""
    from skymend.api.data import fetch_data, public_sets

    if name is None:
        if as_json:
            return print_json([asdict(dataset) for dataset in public_sets()])
        for dataset in public_sets():
            remark = "" if dataset.url else " (not fetched: ask the publisher for terms)"
            print(f"{dataset.name}: {dataset.content}\n  {dataset.credit}, {dataset.page}")
            print(f"  Licence: {dataset.licence}{remark}")
        return None
    out = out or Path(name)
    with show_progress() as progress:
        result = fetch_data(name, out, archive=archive, progress=progress)
    if as_json:
        return print_json({"out": out, **asdict(result)})
    print(f"Credit: {result.set.credit}, {result.set.page}\nLicence: {result.set.licence}")
    print(f"Wrote {result.pictures} images to {out}.")
    print(
        f"Next: skymend map {shlex.quote(str(out / 'photos'))} --out site"
        if name == "survey"
        else _format_next_step(out)
    )
    return None


def _format_next_step(labelled_directory: Path) -> str:
    train_directory = labelled_directory / "train"
    directory = train_directory if train_directory.is_dir() else labelled_directory
    return f"Next: skymend train {shlex.quote(str(directory))} --out my.model"
