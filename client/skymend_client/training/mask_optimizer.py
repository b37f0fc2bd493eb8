"""The mask decoder in torch, and a client's local gradient descent on it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from skymend_common.model.mask_network import HEAD_STRIDE, Layer, fold_scaling
from skymend_common.model.tensors import Arrays

HAS_NATIVE_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@dataclass(frozen=True)
class MaskOptimizerConfig:
    """The local optimizer and its loss. Chosen on the train splits of `road-cracks` and `lawn-cover`."""

    momentum: float = 0.9
    dice_weight: float = 0.5
    dice_smoothing_px: int = 100


OPTIMIZER_CONFIG = MaskOptimizerConfig()


@contextmanager
def limit_torch_threads(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


class TorchDecoder:
    def __init__(self, layers: list[Layer], weights: Arrays, scaling: Arrays, thread_count: int = 1) -> None:
        self._layers = layers
        self._thread_count = thread_count
        self._weights = {key: torch.tensor(value, dtype=torch.float32) for key, value in weights.items()}
        self._scaling = {key: torch.tensor(value, dtype=torch.float32) for key, value in scaling.items()}

    def get_flat_weights(self) -> np.ndarray:
        return torch.cat([value.detach().flatten() for value in self._weights.values()]).numpy()

    def compute_logits(self, inputs: Arrays) -> np.ndarray:
        with torch.no_grad(), limit_torch_threads(self._thread_count):
            return self._run_forward(inputs).numpy()

    def train_steps(self, batches: Iterable[tuple[Arrays, np.ndarray]], learning_rates: Iterable[float]) -> float:
        """Take one optimizer step for each of `batches` and `learning_rates`, and return the mean loss.

        The optimizer is Muon (Jordan et al. 2024), with RMS-scaled momentum for biases. It needs a few warm-up steps
        where Adam needs dozens, which suits short rounds that start without optimizer state.
        """
        momentum = OPTIMIZER_CONFIG.momentum
        weights = [value.requires_grad_() for value in self._weights.values()]
        velocities = [torch.zeros_like(value) for value in weights]
        losses = []
        with limit_torch_threads(self._thread_count):
            for learning_rate, (inputs, targets) in zip(learning_rates, batches, strict=True):
                loss = _compute_loss(self._run_forward(inputs), torch.from_numpy(targets))
                gradients = torch.autograd.grad(loss, weights)
                with torch.no_grad():
                    for weight, velocity, gradient in zip(weights, velocities, gradients, strict=True):
                        update = gradient.add(velocity.mul_(momentum).add_(gradient), alpha=momentum)
                        weight.sub_(_orthogonalize_update(update), alpha=learning_rate)
                losses.append(loss.item())
        return float(np.mean(losses))

    def _run_forward(self, inputs: Mapping[str, np.ndarray]) -> torch.Tensor:
        dtype = torch.bfloat16 if HAS_NATIVE_BFLOAT16 else torch.float32
        weights = {key: value.to(dtype) for key, value in fold_scaling(self._weights, self._scaling).items()}
        outputs = {key: torch.from_numpy(x).to(dtype, memory_format=torch.channels_last) for key, x in inputs.items()}
        for layer in self._layers:
            first, *addends = (outputs[name] for name in layer.sources)
            weight = weights[f"{layer.name}.weight"]
            bias = weights[f"{layer.name}.bias"]
            x = functional.conv2d(sum(addends, first), weight, bias, layer.stride, layer.padding)
            for name in layer.skips:
                x.add_(outputs[name])
            x = x if layer.linear else x.relu_()
            outputs[layer.name] = functional.interpolate(x, scale_factor=2) if layer.upsample else x
        return functional.pixel_shuffle(outputs["head"], HEAD_STRIDE).float()


def _compute_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return cross-entropy plus Dice loss, which offsets the class imbalance of thin or rare damage."""
    smoothing = OPTIMIZER_CONFIG.dice_smoothing_px
    probabilities = logits.sigmoid()
    dice = (2 * (probabilities * targets).sum() + smoothing) / (probabilities.sum() + targets.sum() + smoothing)
    return functional.binary_cross_entropy_with_logits(logits, targets) + OPTIMIZER_CONFIG.dice_weight * (1 - dice)


def _orthogonalize_update(update: torch.Tensor) -> torch.Tensor:
    """Bring all singular values of `update` near 1 by Newton-Schulz iteration. A vector is only normalized."""
    x = update.reshape(len(update), -1) / (update.norm() + 1e-12)
    if update.ndim == 1:
        return x.reshape(update.shape)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.reshape(update.shape)
