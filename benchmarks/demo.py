"""Time the whole demo with an empty feature cache and the backbone already downloaded.

python -m benchmarks.demo
"""

import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.measure import measure_skymend
from skymend_common.model.backbone import load_backbone
from skymend_common.model.recipe import Recipe
from skymend_common.utils.cache import get_cache_directory


def main() -> None:
    load_backbone(Recipe.preset("fast"))
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(get_cache_directory("backbones"), Path(directory, "cache", "backbones"))
        cost = measure_skymend(
            "demo", "--out", Path(directory, "demo"), "--json", env={"SKYMEND_CACHE": f"{directory}/cache"}
        )
    print(f"{cost}, load {os.getloadavg()[0]:.1f}")
    print(cost.stdout, end="")


if __name__ == "__main__":
    main()
