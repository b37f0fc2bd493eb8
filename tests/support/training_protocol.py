"""Generated features, a recording client, and the keys that each training step sends."""

from dataclasses import dataclass, field

import numpy as np
from pydantic import TypeAdapter

from skymend_common.model.labels import Label
from skymend_common.training.exchange import Client
from skymend_common.training.steps import SETTINGS_TYPES

FEATURE_COUNT = 48

_RUN = "labels held_out seed"
_BATCH = f"{_RUN} client_count transformer_budget"
_PROJECTION = "projection.mean projection.gain"
_PROTOTYPES = "prototypes.means prototypes.owners prototypes.counts prototypes.spreads"
_NETWORK = "network.emphasis network.hidden network.bias network.output"
_EXPANSION = "expansion.mean expansion.gain expansion.centres expansion.width expansion.consequents expansion.enhancers"
_READOUT = "readout.weights readout.targets readout.threshold readout.precision"
_DISCRIMINANTS = "discriminants.weights discriminants.offsets"
_CELL_NETWORK = "network.hidden_weights network.hidden_bias network.output_weights network.output_bias"
_DECODER = "map4.scaling map8.scaling map16.scaling weights"

PINNED_KEYS = {
    "census": ("labels held_out", "", "count"),
    "seal": (f"{_BATCH} recipe block_size", "", None),
    "episodes": (
        f"{_BATCH} round",
        f"{_PROJECTION} {_PROTOTYPES} reference_basis {_NETWORK} log_gains",
        f"{_NETWORK} log_gains loss accuracy",
    ),
    "least-squares": (f"{_BATCH} problems rounds round", None, None),
    "cell-gradient": (
        f"{_BATCH} recipe round",
        f"{_PROJECTION} class_weights {_CELL_NETWORK}",
        f"{_CELL_NETWORK} loss accuracy",
    ),
    "score": (
        "labels held_out head",
        f"{_PROJECTION} {_NETWORK} {_PROTOTYPES} whitening {_DISCRIMINANTS} reference_basis {_EXPANSION} {_READOUT}",
        "confusion calibration",
    ),
    "mask-count": ("objects", "", ""),
    "mask-survey": ("objects recipe", "", "damaged map4 map8 map16 megapixels source_megapixels cracks"),
    "mask-train": ("objects recipe pictures cracks rounds steps round", _DECODER, "update loss"),
    "mask-tally": ("objects recipe pictures cracks", _DECODER, "hits marked truth ratio_error"),
    "cnn-train": (f"{_RUN} recipe counts tile_px round", "weights", "update loss accuracy"),
    "cnn-score": ("labels held_out head tile_px", "network", "confusion calibration"),
    "private.census": ("labels held_out", "mean gain", "counts"),
    "private.centre": ("labels held_out", "mean gain", "moments level"),
    "private.spread": ("labels held_out", "mean gain", "moments level"),
    "private.prototypes": ("labels held_out", "mean gain", "sums"),
    "private.descent": (
        "labels held_out round",
        "mean gain signs siblings weights prototypes judges",
        "prototypes judges",
    ),
}
"""By step, in order: the request's settings, its arrays without their object index, and the response's arrays.

None stands for names that depend on the labels, which `test_stored_keys` pins for one example.
"""


@dataclass
class RecordingClient:
    """Forwards to `client`, and records each (request, response) in `exchanges`."""

    client: Client
    exchanges: list = field(default_factory=list)

    def handle_request(self, request):
        response = self.client.handle_request(request)
        self.exchanges.append((request, response))
        return response


def assert_pinned_keys(recorder):
    """Assert that the exchanges of `recorder` have the pinned keys and typed settings, and return their steps."""
    for request, response in recorder.exchanges:
        setting_keys, request_keys, response_keys = PINNED_KEYS[request.step]
        assert list(request.settings) == setting_keys.split()
        if request_keys is not None:
            assert list(dict.fromkeys(map(_remove_object_index, request.arrays))) == request_keys.split()
        if response_keys is not None:
            assert all(list(partial_sum.arrays) == response_keys.split() for partial_sum in response.values())
        type_hints = SETTINGS_TYPES[request.step].__annotations__
        assert type_hints.keys() == request.settings.keys()
        for key, value in request.settings.items():
            TypeAdapter(type_hints[key]).validate_python(value, strict=True)
    return {request.step for request, _ in recorder.exchanges}


def _remove_object_index(key):
    return ".".join(name if name.startswith("map") else name.rstrip("0123456789") for name in key.split("."))


def generate_samples(label_counts, seed=0, separation=3.0):
    """Return Gaussian features and their labels. Damage shifts an object's mean by `separation` standard deviations."""
    rng = np.random.default_rng(seed)
    features = []
    labels = []
    for text, count in label_counts.items():
        label = Label.parse(text)
        mean = 2 * np.random.default_rng(list(label.object.encode())).standard_normal(FEATURE_COUNT)
        shift = separation * bool(label.damaged) / FEATURE_COUNT**0.5
        features.append(mean + shift + rng.standard_normal((count, FEATURE_COUNT)))
        labels += [label] * count
    return np.vstack(features).astype(np.float32), labels
