"""Score scene analysis on whole real scenes, print each figure beside its target, and write contact sheets.

python -m benchmarks.scenes NAME MODEL WORK [--split train|test] [--limit N]
"""

import argparse
import logging
import time
from pathlib import Path

from benchmarks.scenes import houses, roads, surfaces
from benchmarks.scenes.scoring import BenchmarkOptions

BENCHMARKS = {
    "surfaces": surfaces.score_held_out_scenes,
    "survey": surfaces.score_survey_points,
    "houses": houses.score_orthophoto,
    "house-photos": houses.score_photos,
    "road-cracks": roads.score_cracks,
    "road-distress": roads.score_distress_boxes,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scenes", description=__doc__.partition("\n")[0])
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("model", type=Path, help="the model file; `surfaces` trains its own with this one's recipe")
    parser.add_argument("work", type=Path, help="the directory for inputs, inspections and contact sheets")
    parser.add_argument("--split", choices=("train", "test"), default="test", help="of the houses and the cracks")
    parser.add_argument("--limit", type=int, help="the maximum number of images, houses or folds")
    parser.add_argument("--seed", type=int, default=0, help="of the houses' choice and positions")
    arguments = parser.parse_args()
    if arguments.limit is not None and arguments.limit < 1:
        parser.error(f"--limit must be at least 1, got {arguments.limit}")
    logging.disable(logging.WARNING)
    directory = arguments.work / arguments.name
    directory.mkdir(parents=True, exist_ok=True)
    options = BenchmarkOptions(arguments.model, directory, arguments.split, arguments.limit, arguments.seed)
    for figure in BENCHMARKS[arguments.name](options):
        print(figure, flush=True)
    print(f"{time.process_time():.0f} CPU s. The contact sheets are in {directory}")


if __name__ == "__main__":
    main()
