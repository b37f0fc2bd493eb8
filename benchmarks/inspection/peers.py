"""The dense peer of `skymend inspect`: torchvision's LR-ASPP on MobileNetV3-Large at 1920 x 1080, in ONNX Runtime.

It only computes logits: it assesses no damage, tracks nothing and writes no report. Its weights are random, which does
not change its speed.
"""

import queue
import sys
import threading
import time
from pathlib import Path

FRAME_SIZE = (1920, 1080)
CLASS_COUNT = 5


def run_network(video: str, network: str, max_frame_count: str = "0") -> None:
    """Segment `video`, or its first `max_frame_count` frames, on all cores, with decoding in a thread of its own.

    Print the number of frames, and the mean seconds per frame after the first.
    """
    import cv2
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Spinning would starve the decoder.
    options.add_session_config_entry("session.set_denormal_as_zero", "1")  # Random weights may give tiny activations.
    session = onnxruntime.InferenceSession(network, options, providers=["CPUExecutionProvider"])
    input_queue = queue.Queue(2)

    def decode_frames() -> None:
        capture = cv2.VideoCapture(video)
        for _ in range(int(max_frame_count) or sys.maxsize):
            if (frame := capture.read()[1]) is None:
                break
            input_queue.put(cv2.dnn.blobFromImage(frame, 1 / 255, FRAME_SIZE, swapRB=True))
        input_queue.put(None)

    threading.Thread(target=decode_frames).start()
    end_times_s = []
    while (images := input_queue.get()) is not None:
        session.run(None, {"images": images})
        end_times_s.append(time.perf_counter())
    print(len(end_times_s), (end_times_s[-1] - end_times_s[0]) / max(1, len(end_times_s) - 1))


def export_network(network: str) -> None:
    import torch
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    model = lraspp_mobilenet_v3_large(weights=None, weights_backbone=None, num_classes=CLASS_COUNT).eval()
    images = torch.zeros(1, 3, *FRAME_SIZE[::-1])
    torch.onnx.export(model, (images,), Path(network), input_names=["images"], dynamo=False)


if __name__ == "__main__":
    commands = {"run": run_network, "export": export_network}
    commands[sys.argv[1]](*sys.argv[2:])
