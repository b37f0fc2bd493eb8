"""SigLIP (Zhai et al. 2023), a vision-language model whose text and image embeddings share one space.

It runs directly on the published weights, so that an image can be pooled over several regions in one pass.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from sentencepiece import SentencePieceProcessor
from torch.nn import functional

from skymend_client.training.mask_optimizer import HAS_NATIVE_BFLOAT16, limit_torch_threads
from skymend_client.utils.parallel import map_parallel
from skymend_common.utils.atomic import atomic_path
from skymend_common.utils.cache import get_cache_directory
from skymend_common.utils.errors import SetupError
from skymend_common.utils.progress import ProgressCallback

REPOSITORY = "google/siglip-base-patch16-224"
REVISION = "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
INPUT_PX = 224
PATCH_PX = 16

_FILE_NAMES = "spiece.model", "model.safetensors"
_HEAD_CHANNELS = 64
_TEXT_BATCH_SIZE = 8
_DTYPE = torch.bfloat16 if HAS_NATIVE_BFLOAT16 else torch.float32


def fetch_siglip() -> Path:
    """Return the directory of the pinned weights. Only a file that is not in the Hugging Face cache is downloaded."""
    try:
        for name in _FILE_NAMES:
            path = try_to_load_from_cache(REPOSITORY, name, revision=REVISION)
            if not isinstance(path, str):
                path = hf_hub_download(REPOSITORY, name, revision=REVISION)
    except Exception as error:  # The hub client and its HTTP library share no base exception class.
        raise SetupError(
            f"{REPOSITORY} cannot be downloaded ({type(error).__name__}): connect to Hugging Face once, or give "
            f"--vision-language-model a directory with its {' and '.join(_FILE_NAMES)}",
            code="vision_language_model_unavailable",
        ) from error
    return Path(str(path)).parent


class Siglip:
    """The weights in `directory`. Embeddings are float32 unit vectors. It is thread-safe."""

    def __init__(self, directory: Path) -> None:
        self._weights_path = directory / "model.safetensors"
        try:
            self._tokenizer = SentencePieceProcessor(str(directory / "spiece.model"))
            with safe_open(self._weights_path, "pt") as file:
                file.get_slice("text_model.head.weight")
                patch_count = file.get_slice("vision_model.embeddings.position_embedding.weight").get_shape()[0]
            if patch_count != (INPUT_PX // PATCH_PX) ** 2:
                raise SafetensorError(f"the input has {patch_count} patches")
            self._vision = _Transformer(self._weights_path, "vision_model.")
        except (OSError, RuntimeError, SafetensorError) as error:
            raise SetupError(
                f"{directory} does not hold the {' and '.join(_FILE_NAMES)} of {REPOSITORY} ({error}): "
                "download them again",
                code="vision_language_model_corrupt",
            ) from error

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return [len(texts), channels], using the cache on disk."""
        status = self._weights_path.stat()
        signature = str(self._weights_path.resolve()), status.st_size, status.st_mtime_ns
        keys = [hashlib.sha256(json.dumps([signature, text]).encode()).hexdigest()[:32] for text in texts]
        paths = {text: get_cache_directory("prompts") / f"{key}.npy" for text, key in zip(texts, keys, strict=True)}
        embeddings = {}
        for text, path in paths.items():
            with suppress(OSError, ValueError, EOFError):
                embeddings[text] = np.load(path)
        if missing_texts := [text for text in paths if text not in embeddings]:
            embeddings |= dict(zip(missing_texts, self._run_text_encoder(missing_texts), strict=True))
            for text in missing_texts:
                with atomic_path(paths[text]) as temporary_path:
                    np.save(temporary_path, embeddings[text])
        return np.stack([embeddings[text] for text in texts])

    def encode_images(self, images: Sequence[np.ndarray], progress: ProgressCallback) -> list[np.ndarray]:
        """Map each of `images`, RGB uint8 [INPUT_PX, INPUT_PX, 3], to the tokens [patches, channels] of its patches."""
        with limit_torch_threads(1):
            return list(map_parallel(self._encode_image, images, "Naming surfaces", progress))

    @torch.inference_mode()
    def _encode_image(self, image: np.ndarray) -> np.ndarray:
        vision = self._vision
        pixels = (torch.tensor(image).permute(2, 0, 1)[None] / 127.5 - 1).to(_DTYPE)
        kernel, bias = (vision.weights[f"embeddings.patch_embedding.{name}"] for name in ("weight", "bias"))
        patches = functional.conv2d(pixels, kernel, bias, PATCH_PX).flatten(2).transpose(1, 2)
        return vision.normalize_tokens(vision.encode_tokens(patches), "post_layernorm")[0].float().numpy()

    @torch.inference_mode()
    def embed_regions(self, patch_tokens: np.ndarray, region_weights: np.ndarray) -> np.ndarray:
        """Pool `patch_tokens` into [regions, channels]. `region_weights` [regions, patches] multiply the attention."""
        vision = self._vision
        weights = vision.weights
        tokens = torch.tensor(patch_tokens)[None].to(_DTYPE)
        probes = weights["head.probe"].expand(1, len(region_weights), -1)
        projections = zip(
            (probes, tokens, tokens),
            weights["head.attention.in_proj_weight"].chunk(3),
            weights["head.attention.in_proj_bias"].chunk(3),
            strict=True,
        )
        query, key, value = (functional.linear(*arguments) for arguments in projections)
        log_weights = torch.tensor(region_weights).log().to(_DTYPE)
        pooled = vision.apply_linear(_apply_attention(query, key, value, log_weights), "head.attention.out_proj")
        pooled = pooled + vision.apply_mlp(vision.normalize_tokens(pooled, "head.layernorm"), "head.mlp")
        return functional.normalize(pooled[0].float()).numpy()

    @torch.inference_mode()
    def _run_text_encoder(self, texts: Sequence[str]) -> np.ndarray:
        encoder = _Transformer(self._weights_path, "text_model.")
        token_count = len(encoder.weights["embeddings.position_embedding.weight"])
        # The model was trained on lower-case words, padded with the end token, and it pools the last position.
        token_ids = torch.full((len(texts), token_count), self._tokenizer.eos_id())
        for row, text in enumerate(texts):
            ids = self._tokenizer.encode(" ".join(re.findall(r"[^\W_]+", text.lower())))[: token_count - 1]
            token_ids[row, : len(ids)] = torch.tensor(ids)
        table = encoder.weights["embeddings.token_embedding.weight"]
        tokens = torch.cat([encoder.encode_tokens(table[ids])[:, -1] for ids in token_ids.split(_TEXT_BATCH_SIZE)])
        pooled = encoder.apply_linear(encoder.normalize_tokens(tokens, "final_layer_norm"), "head")
        return functional.normalize(pooled.float()).numpy()


class _Transformer:
    """The pre-norm encoder whose weights in the file at `path` start with `prefix`."""

    def __init__(self, path: Path, prefix: str) -> None:
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            self.weights = {name.removeprefix(prefix): file.get_tensor(name).to(_DTYPE) for name in names}
        self._layer_count = sum(name.endswith(".layer_norm1.weight") for name in names)

    def encode_tokens(self, tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens + self.weights["embeddings.position_embedding.weight"]
        for index in range(self._layer_count):
            layer = f"encoder.layers.{index}"
            normalized = self.normalize_tokens(tokens, f"{layer}.layer_norm1")
            query, key, value = (self.apply_linear(normalized, f"{layer}.self_attn.{name}_proj") for name in "qkv")
            tokens = tokens + self.apply_linear(_apply_attention(query, key, value), f"{layer}.self_attn.out_proj")
            tokens = tokens + self.apply_mlp(self.normalize_tokens(tokens, f"{layer}.layer_norm2"), f"{layer}.mlp")
        return tokens

    def apply_linear(self, inputs: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(inputs, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def apply_mlp(self, inputs: torch.Tensor, name: str) -> torch.Tensor:
        hidden = functional.gelu(self.apply_linear(inputs, f"{name}.fc1"), approximate="tanh")
        return self.apply_linear(hidden, f"{name}.fc2")

    def normalize_tokens(self, tokens: torch.Tensor, name: str) -> torch.Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(tokens, weight.shape, weight, bias, eps=1e-6)


def _apply_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, log_weights: torch.Tensor | None = None
) -> torch.Tensor:
    """Apply multi-head attention to inputs [n, tokens, channels]. `log_weights` [queries, keys] offset its logits."""
    query, key, value = (inputs.unflatten(2, (-1, _HEAD_CHANNELS)).transpose(1, 2) for inputs in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, log_weights).transpose(1, 2).flatten(2)
