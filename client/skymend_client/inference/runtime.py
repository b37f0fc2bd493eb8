"""ONNX Runtime sessions on the best available execution provider."""

from typing import Any

from skymend_client.utils.parallel import get_cpu_count

_ACCELERATED_PROVIDERS = ("CUDAExecutionProvider", "OpenVINOExecutionProvider", "DmlExecutionProvider")


def create_inference_session(network: bytes, threads: int | None = None) -> Any:
    """Load the ONNX model `network`. `threads` defaults to the CPU count."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or get_cpu_count()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False  # An arena keeps the peak of every network and input size for good.
    providers = [name for name in _ACCELERATED_PROVIDERS if name in onnxruntime.get_available_providers()]
    return onnxruntime.InferenceSession(network, options, providers=[*providers, "CPUExecutionProvider"])
