"""Mask accuracy, training cost and inference time: python -m benchmarks.masks MODE

fast|accurate [MODEL]    simulate four drones at skew 0.1 on both data sets, and score what `predict --masks` writes
decoders fast|accurate   train the same drones' decoders alone, in one process, and score them on the true object
dates fast|accurate      cross-validate the lawn decoder over two halves of the train split's dates
morphology               score the paper's measure
speed MODEL              time the model's decoder against morphology and a U-Net
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import DATA_DIRECTORY, measure_skymend
from skymend.simulation.dealing import partition_dirichlet
from skymend_client.imaging.images import read_image
from skymend_client.imaging.mask_files import get_mask_path, read_mask
from skymend_client.imaging.morphology import segment_damage
from skymend_client.inference.runtime import create_inference_session
from skymend_client.inference.segmenter import Segmenter
from skymend_client.training.dataset import Example, scan
from skymend_client.training.local_federation import LocalFederation
from skymend_client.training.mask_trainer import MaskTrainer
from skymend_common.model.backbone import load_backbone
from skymend_common.model.limits import MIN_SAMPLE_COUNT
from skymend_common.model.model import Model
from skymend_common.model.recipe import Recipe
from skymend_common.training.mask_rounds import train_mask_decoder

DATASETS = [DATA_DIRECTORY / "pictures" / name for name in ("road-cracks", "lawn-cover")]


def format_mask_scores(examples: Iterable[Example], predict_mask: Callable[[Example], np.ndarray]) -> str:
    """Format the F1 over all pixels together, and the mean absolute error of each image's damage ratio."""
    intersection_px = 0
    total_px = 0
    errors = []
    for example in examples:
        assert example.mask
        predicted = predict_mask(example)
        expected = read_mask(example.mask)
        intersection_px += np.sum(predicted & expected)
        total_px += predicted.sum() + expected.sum()
        errors.append(100 * abs(predicted.mean() - expected.mean()))
    standard_error = np.std(errors, ddof=1) / len(errors) ** 0.5
    f1 = 200 * intersection_px / total_px
    return f"F1 {f1:.1f}, ratio error {np.mean(errors):.2f} points (standard error {standard_error:.2f})"


def read_predicted_mask(mask_directory: Path, example: Example) -> np.ndarray:
    return read_mask(get_mask_path(mask_directory / example.path.name))


def segment_example(segment_image: Callable[[np.ndarray, str], np.ndarray], example: Example) -> np.ndarray:
    return segment_image(read_image(example.path), example.object)


def benchmark_federated(preset: str, model_path: Path, work_directory: Path) -> None:
    options = ("--drones", 4, "--skew", 0.1, "--preset", preset, "--out", model_path, "--json")
    cost = measure_skymend("simulate", *(dataset / "train" for dataset in DATASETS), *options)
    traffic_mb = json.loads(cost.stdout)["bytes_per_drone"] / 1e6
    print(
        f"{preset}: {cost.seconds:.0f} s, {cost.cpu_seconds:.0f} CPU s at load {os.getloadavg()[1]:.1f},"
        f" {cost.peak_mb:.0f} MB in the largest process, {traffic_mb:.1f} MB per drone"
    )
    for dataset in DATASETS:
        mask_directory = work_directory / dataset.name
        cost = measure_skymend("predict", model_path, dataset / "test", "--masks", mask_directory, "--json")
        lines = cost.stdout.splitlines()
        examples = scan([dataset / "test"])
        error_count = sum(json.loads(line)["object"] != examples[0].object for line in lines)
        scores = format_mask_scores(examples, partial(read_predicted_mask, mask_directory))
        print(f"  {dataset.name}: {scores}; {error_count} of {len(lines)} images had the wrong object")


def benchmark_decoders(preset: str) -> None:
    recipe = Recipe.preset(preset)
    backbone = load_backbone(Recipe())  # Both presets have the same feature maps.
    partitions = partition_dirichlet(scan(dataset / "train" for dataset in DATASETS), drone_count=4, skew=0.1)
    trainers = [MaskTrainer(partition, backbone, 1, seed) for seed, partition in enumerate(partitions)]
    federation = LocalFederation(trainers, MIN_SAMPLE_COUNT)
    for dataset in DATASETS:
        examples = scan([dataset / "test"])
        start_s = time.process_time()
        name = examples[0].object
        segmenter = Segmenter(backbone, train_mask_decoder(federation, backbone, recipe.masks, [name]), 1)
        mask_counts = [sum(example.object == name for example in partition) for partition in partitions]
        print(f"{dataset.name}: masks per drone {mask_counts}, {time.process_time() - start_s:.0f} CPU s", flush=True)
        print(" ", format_mask_scores(examples, partial(segment_example, segmenter.segment_damage)), flush=True)


def benchmark_lawn_dates(preset: str) -> None:
    backbone = load_backbone(Recipe())
    examples = scan([DATASETS[1] / "train"])
    dates = {example: example.path.name.split("_")[2] for example in examples}
    folds = {example: sorted(set(dates.values())).index(date) % 2 for example, date in dates.items()}
    segmenters = []
    for fold in range(2):
        trainer = MaskTrainer([example for example in examples if folds[example] != fold], backbone, 1, fold)
        decoder = train_mask_decoder(LocalFederation([trainer]), backbone, Recipe.preset(preset).masks, ["lawn"])
        segmenters.append(Segmenter(backbone, decoder, 1))

    def predict_mask(example: Example) -> np.ndarray:
        return segment_example(segmenters[folds[example]].segment_damage, example)

    print(format_mask_scores(examples, predict_mask))


def benchmark_morphology() -> None:
    for dataset in DATASETS:
        print(dataset.name, format_mask_scores(scan([dataset / "test"]), partial(segment_example, segment_damage)))


def export_unet() -> bytes:
    """Return a standard U-Net on ResNet-18 as ONNX. Its weights are random, which does not change its speed."""
    import timm
    import torch

    from skymend_common.model.backbone_export import NormalizedInput, export_onnx

    class UNet(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = NormalizedInput(timm.create_model("resnet18", features_only=True))
            self.blocks = torch.nn.ModuleList(
                torch.nn.Sequential(
                    *(torch.nn.Conv2d(in_channels, out_channels, 3, padding=1), torch.nn.ReLU()),
                    *(torch.nn.Conv2d(out_channels, out_channels, 3, padding=1), torch.nn.ReLU()),
                )
                for in_channels, out_channels in ((768, 256), (384, 128), (192, 64), (128, 32), (32, 16))
            )
            self.head = torch.nn.Conv2d(16, 1, 3, padding=1)

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            *skips, x = self.encoder(images)
            for block in self.blocks:
                x = torch.nn.functional.interpolate(x, scale_factor=2)
                x = block(torch.cat([x, skips.pop()], 1) if skips else x)
            return self.head(x)

    return export_onnx(UNet(), "images", 64, {1: "h", 0: "n", 2: "w"})


def benchmark_speed(model: Model) -> None:
    segmenter = Segmenter(model.backbone, model.masks, threads=1)
    unet = create_inference_session(export_unet(), threads=1)
    methods = {
        f"{model.recipe.name} decoder": lambda image: segmenter.segment_damage(image, "road"),
        "road morphology": lambda image: segment_damage(image, "road"),
        "U-Net on ResNet-18": lambda image: unet.run(None, {"images": image[None]}),
    }
    road = np.tile(read_image(scan([DATASETS[0] / "test"])[0].path), (3, 3, 1))
    for side_px in (160, 224, 1024):
        image = np.ascontiguousarray(road[:side_px, :side_px])
        for name, method in methods.items():
            durations_s = []
            for _ in range(3 if side_px > 224 else 15):
                start_s = time.process_time()
                method(image)
                durations_s.append(time.process_time() - start_s)
            print(f"{side_px} px, {name}: {1000 * np.median(durations_s):.1f} CPU ms")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["morphology"]:
            benchmark_morphology()
        case ["decoders", preset_name]:
            benchmark_decoders(preset_name)
        case ["dates", preset_name]:
            benchmark_lawn_dates(preset_name)
        case ["speed", path]:
            benchmark_speed(Model.load(path))
        case ["fast" | "accurate" as preset_name, *paths]:
            with tempfile.TemporaryDirectory() as temporary_directory:
                output_path = Path(paths[0] if paths else f"{temporary_directory}/masks.model")
                benchmark_federated(preset_name, output_path, Path(temporary_directory))
        case _:
            sys.exit(__doc__)
