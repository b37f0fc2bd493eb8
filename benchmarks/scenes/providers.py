"""Compare the list and the speed of ONNX Runtime's CUDA provider with those of its CPU provider.

python -m benchmarks.scenes.providers MODEL WORK SOURCE... [--threads N]

It needs `onnxruntime-gpu` in place of `onnxruntime`, and fails if a session falls back to the CPU provider.
"""

import argparse
import logging
import time
from pathlib import Path
from unittest.mock import patch

import onnxruntime

import skymend
from skymend_client.inspection.results.record import Defect, Inspection

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
MIN_MATCH_IOU = 0.5


def inspect_with_provider(provider: str, options: argparse.Namespace, source: Path) -> tuple[Inspection, float]:
    """Return the inspection of `source` on `provider`, and its wall time in seconds, including session creation."""
    session_class = onnxruntime.InferenceSession

    def create_checked_session(*arguments: object, **keywords: object) -> onnxruntime.InferenceSession:
        session = session_class(*arguments, **keywords)
        if session.get_providers()[0] != provider:
            raise SystemExit(f"expected a session on {provider}, got {session.get_providers()}")
        return session

    with (
        patch.object(onnxruntime, "get_available_providers", lambda: list({provider, CPU_PROVIDER})),
        patch.object(onnxruntime, "InferenceSession", create_checked_session),
    ):
        start_time = time.perf_counter()
        inspection = skymend.inspect(
            options.model, source, options.work / provider / source.stem, threads=options.threads
        )
        return inspection, time.perf_counter() - start_time


def compute_best_iou(defect: Defect, inspection: Inspection) -> float:
    """Return the greatest IoU of `defect` with a defect of the same object in `inspection`."""
    outlines = [other.outline for other in inspection.defects if other.object == defect.object]
    return max(((defect.outline & other).area / (defect.outline | other).area for other in outlines), default=0.0)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scenes.providers", description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("work", type=Path, help="the directory for the inspections")
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, help="the number of cores to use; by default all")
    options = parser.parse_args()
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        parser.error(f"{CUDA_PROVIDER} is not available: install onnxruntime-gpu in place of onnxruntime")
    logging.disable(logging.WARNING)
    for source in options.sources:
        cpu, cpu_seconds = inspect_with_provider(CPU_PROVIDER, options, source)
        cuda, cuda_seconds = inspect_with_provider(CUDA_PROVIDER, options, source)
        ious = [iou for defect in cpu.defects if (iou := compute_best_iou(defect, cuda)) >= MIN_MATCH_IOU]
        print(
            f"{source}, CPU against CUDA: {len(cpu.defects)} and {len(cuda.defects)} defects, of which {len(ious)} "
            f"match with a least IoU of {min(ious, default=1):.3f}; {cpu.assessed_fraction:.2%} and "
            f"{cuda.assessed_fraction:.2%} assessed; {cpu_seconds:.1f} s and {cuda_seconds:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
