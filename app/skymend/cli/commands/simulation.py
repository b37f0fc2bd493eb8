"""`skymend simulate` and `skymend deal`."""

import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer

from skymend.cli.commands.fleet_options import ServerAddress, print_result
from skymend.cli.commands.options import BackboneName, CellBackboneName, ModelOut, Preset, TileMetres
from skymend.cli.terminal import AsJson, show_progress

app = typer.Typer()

Data = Annotated[list[Path], typer.Argument(help="Labelled directories. Each is one drone, unless --drones is given.")]
Drones = Annotated[int | None, typer.Option(help="Pool the directories and partition them among this many drones.")]
Skew = Annotated[
    float | None, typer.Option(help="Dirichlet concentration over labels; 0.1 is very uneven. Default: 0.5.")
]
Seed = Annotated[int, typer.Option(min=0, help="The random seed of the partition and of training.")]


@app.command("simulate", epilog="Example: skymend simulate roofs roads --drones 4 --skew 0.1 --out town.model")
def simulate_fleet(
    data: Data,
    out: ModelOut,
    drones: Drones = None,
    skew: Skew = None,
    seed: Seed = 0,
    preset: Preset = "fast",
    backbone: BackboneName = None,
    cell_backbone: CellBackboneName = None,
    tile_m: TileMetres = None,
    epsilon: Annotated[float, typer.Option(min=0, help="Differential privacy for each image; 0 is off.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Train with a real server and one process per drone, by secure aggregation over mutual TLS on loopback."""
    from skymend.api.simulation import simulate
    from skymend_common.model.recipe import Recipe

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    surfaces = {"backbone": cell_backbone} if cell_backbone else None
    recipe = Recipe.preset(preset, seed=seed, backbone=backbone, surfaces=surfaces, tile_m=tile_m)
    with show_progress() as progress:
        simulation = simulate(
            data, out, drones=drones, skew=skew, seed=seed, recipe=recipe, epsilon=epsilon, progress=progress
        )
    summary = {"drones": simulation.drones, "rounds": simulation.rounds, "seconds": round(simulation.seconds, 2)}
    print_result(
        as_json,
        {"model": out, "objects": simulation.model.objects, **summary, "bytes_per_drone": simulation.bytes_per_drone},
        f"{simulation.drones} drones took {simulation.rounds} secure rounds in {simulation.seconds:.1f} s, "
        f"with {simulation.bytes_per_drone / 1e6:.1f} MB of traffic per drone.",
        f"Wrote {out}, which knows {', '.join(simulation.model.objects)}.",
        f"Next: skymend evaluate {shlex.quote(str(out))} DATA",
    )


@app.command("deal", epilog="Example: skymend deal roofs roads --drones 4 --out fleet")
def prepare_simulated_fleet(
    data: Data,
    out: Annotated[Path, typer.Option(help="A new directory, for the server's directory and the drones'.")],
    drones: Drones = None,
    skew: Skew = None,
    seed: Seed = 0,
    preset: Preset = "fast",
    backbone: BackboneName = None,
    cell_backbone: CellBackboneName = None,
    tile_m: TileMetres = None,
    address: ServerAddress = "127.0.0.1:7443",
    as_json: AsJson = False,
) -> None:
    """Enrol a simulated fleet without training it, to run by hand or on Flower's SuperLink or simulation engine."""
    from skymend.api.simulation import prepare_fleet
    from skymend_common.model.recipe import Recipe

    surfaces = {"backbone": cell_backbone} if cell_backbone else None
    recipe = Recipe.preset(preset, seed=seed, backbone=backbone, surfaces=surfaces, tile_m=tile_m)
    drone_directories = prepare_fleet(data, out, drones=drones, skew=skew, seed=seed, recipe=recipe, address=address)
    print_result(
        as_json,
        {"server": out / "server", "drones": drone_directories, "address": address},
        f"# Wrote {out}. Next, each in a terminal of its own:",
        f"skymend server start --home {shlex.quote(str(out / 'server'))}",
        *(f"skymend drone run --home {shlex.quote(str(directory))}" for directory in drone_directories),
    )
