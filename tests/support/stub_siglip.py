"""A tiny checkpoint in SigLIP's format, which matches a region's mean colour with one colour per keyword."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

CHANNEL_COUNT = 64
TOWN_COLOURS = {
    "gable": (120, 140, 158),
    "shingle": (85, 105, 118),
    "tiled": (215, 128, 82),
    "asphalt": (106, 106, 113),
    "path": (195, 188, 178),
    "lawn": (115, 150, 68),
    "bushes": (45, 100, 45),
    "water": (55, 115, 150),
}
"""Words of the default descriptions, and their colours in the generated town."""

_COLOUR_BASIS = np.hstack([np.eye(4), -np.eye(4), np.zeros((4, CHANNEL_COUNT - 8))])
"""It maps (red, green, blue, 1) to a token with a mean of zero, which layer normalization only rescales."""
_COLOUR_BASIS[:3] = (4 * np.eye(3) - 1) @ _COLOUR_BASIS[:3]  # Amplified chroma separates slate from asphalt.


def write_stub_siglip(directory: Path, colours: Mapping[str, tuple[int, int, int]] = TOWN_COLOURS) -> Path:
    """Write the checkpoint into `directory`. A text without a key of `colours` matches nothing."""
    directory.mkdir(parents=True, exist_ok=True)
    content = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(colours),
        model_writer=content,
        model_type="word",
        vocab_size=len(colours) + 3,
        minloglevel=2,
    )
    (directory / "spiece.model").write_bytes(content.getvalue())
    tokenizer = SentencePieceProcessor(model_proto=content.getvalue())
    token_table = np.zeros((len(tokenizer), CHANNEL_COUNT))
    for word, colour in colours.items():
        token_table[tokenizer.encode(word)] = np.append(np.divide(colour, 127.5) - 1, 1) @ _COLOUR_BASIS

    identity = np.eye(CHANNEL_COUNT)
    zero = np.zeros_like(identity)
    weights = {
        "text_model.embeddings.token_embedding.weight": token_table,
        "text_model.embeddings.position_embedding.weight": np.zeros((64, CHANNEL_COUNT)),
        "vision_model.embeddings.patch_embedding.weight": _COLOUR_BASIS[:3].T[..., None, None]
        * np.ones((16, 16))
        / 256,
        "vision_model.embeddings.patch_embedding.bias": _COLOUR_BASIS[3],
        "vision_model.embeddings.position_embedding.weight": np.zeros((196, CHANNEL_COUNT)),
        "vision_model.head.probe": np.zeros((1, 1, CHANNEL_COUNT)),
        "vision_model.head.attention.in_proj_weight": np.vstack([zero, zero, identity]),
        "vision_model.head.attention.in_proj_bias": np.zeros(3 * CHANNEL_COUNT),
    }
    ones = np.ones(CHANNEL_COUNT)
    layers = {"text_model.final_layer_norm": ones, "text_model.head": identity, "vision_model.post_layernorm": ones}
    head_layers = {"attention.out_proj": identity, "layernorm": ones, "mlp.fc1": zero, "mlp.fc2": zero}
    layers |= {f"vision_model.head.{name}": weight for name, weight in head_layers.items()}
    # Uniform attention copies the mean of the words to the last position. It leaves the patches as they are.
    for tower, output_weight in (("text_model", identity), ("vision_model", zero)):
        block = {"layer_norm1": ones, "layer_norm2": ones, "mlp.fc1": zero, "mlp.fc2": zero}
        block |= {"self_attn.q_proj": zero, "self_attn.k_proj": zero, "self_attn.v_proj": identity}
        block["self_attn.out_proj"] = output_weight
        layers |= {f"{tower}.encoder.layers.0.{name}": weight for name, weight in block.items()}
    for name, weight in layers.items():
        weights |= {f"{name}.weight": weight, f"{name}.bias": np.zeros(CHANNEL_COUNT)}
    arrays = {name: np.ascontiguousarray(weight, np.float32) for name, weight in weights.items()}
    safetensors.numpy.save_file(arrays, directory / "model.safetensors")
    return directory
