"""Score clicks and corrections in review, with a script that answers from the true labels.

python -m benchmarks.review_loop NAME WORK [--model MODEL] [--split train|test] [--limit N] [--seed N]
"""

import argparse
import logging
import shutil
import time
from pathlib import Path

from benchmarks.review_loop import cracks, latency, rejections, surfaces
from benchmarks.scenes.scoring import BenchmarkOptions

BENCHMARKS = {
    "surfaces": surfaces.score_clicks,
    "cracks": cracks.score_actions,
    "reject-distress": rejections.score_road_distress,
    "reject-cracks": rejections.score_road_cracks,
    "latency": latency.measure_clicks,
    "responses": latency.measure_responses,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.review_loop", description=__doc__.partition("\n")[0])
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("work", type=Path, help="the directory for inputs, labels, models and inspections")
    parser.add_argument("--model", type=Path, help="the model to start from; the rejection benchmarks need one")
    parser.add_argument("--split", choices=("train", "test"), default="test", help="of the images that are scored")
    parser.add_argument("--limit", type=int, help="the maximum number of scored images")
    parser.add_argument("--seed", type=int, default=0, help="of the images that are labelled")
    arguments = parser.parse_args()
    if arguments.name.startswith("reject") and not arguments.model:
        parser.error(f"{arguments.name} needs --model")
    logging.disable(logging.WARNING)
    directory = arguments.work / arguments.name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    options = BenchmarkOptions(arguments.model, directory, arguments.split, arguments.limit, arguments.seed)
    for figure in BENCHMARKS[arguments.name](options):
        print(figure, flush=True)
    print(f"{time.process_time():.0f} CPU s")


if __name__ == "__main__":
    main()
