"""Arguments and options that several commands take, so that each has one name and one help text."""

from pathlib import Path
from typing import Annotated

import typer

ModelFile = Annotated[Path, typer.Argument(help="A model file.")]
ModelOut = Annotated[Path, typer.Option("--out", help="The model file to write.")]
Preset = Annotated[str, typer.Option("--preset", help="fast, accurate, or cnn for the paper's baseline.")]
BackboneName = Annotated[str | None, typer.Option("--backbone", help="A timm network, by name or directory.")]
CellBackboneName = Annotated[
    str | None, typer.Option("--cell-backbone", help="The DINOv2 network that segments scenes, by name or directory.")
]
TileMetres = Annotated[
    float | None,
    typer.Option(
        "--tile-m",
        "--tile-metres",
        help="A tile's side on the ground, in metres. A model cuts frames to the size that it was trained at.",
    ),
]
PaperRule = Annotated[
    bool, typer.Option("--paper-rule", help="Classify by damaged ratio: 10% of a roof, 25% of a road or lawn.")
]
Thresholds = Annotated[
    list[str] | None, typer.Option("--threshold", help="Classify by damaged ratio, with a threshold such as roof=5%.")
]
Threads = Annotated[int | None, typer.Option("--threads", min=1, help="Cores to use. Default: all.")]
VideoLog = Annotated[Path | None, typer.Option("--log", help="The video's flight log. Default: its subtitles.")]
Offset = Annotated[
    float | None, typer.Option("--offset", help="Seconds into the log at which the video starts. Default: estimated.")
]
FocalLength = Annotated[
    float | None,
    typer.Option("--focal-length", help="The 35 mm equivalent focal length, in mm. Default: as logged or tagged."),
]
