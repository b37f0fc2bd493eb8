"""The `Client` over one drone's images, which dispatches each step to the trainer that handles it."""

from collections.abc import Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from skymend_client.inference.embedder import Embedder
from skymend_client.training.cnn_trainer import CnnTrainer
from skymend_client.training.dataset import Example
from skymend_client.training.episode_views import embed_augmented_views
from skymend_client.training.feature_client import FeatureClient
from skymend_client.training.mask_trainer import MaskTrainer
from skymend_client.training.reframing import reframe_roof_features
from skymend_client.training.sample_index import SampleIndex
from skymend_client.training.surface_trainer import SurfaceTrainer
from skymend_client.training.training_set import TrainingSet
from skymend_client.training.transformer_trainer import TransformerTrainer
from skymend_common.model.backbone import Backbone
from skymend_common.training.exchange import PartialSums, Request
from skymend_common.training.moments import Space, get_class_sum_name
from skymend_common.training.steps import CNN_STEPS, MASK_STEPS, BatchSettings, SealSettings, Step
from skymend_common.utils.progress import ProgressCallback, no_op_progress


class LocalClient:
    """Embeds `examples` on construction. A `seed` makes gradient training reproducible, so a real drone gives none."""

    def __init__(
        self,
        examples: Sequence[Example],
        backbone: Backbone,
        threads: int | None = None,
        progress: ProgressCallback = no_op_progress,
        seed: int | None = None,
    ) -> None:
        embedded = Embedder(backbone, threads).embed_examples(examples, progress)
        self.examples = [examples[index] for index in embedded.readable_indices]
        self.digests = embedded.digests
        self.file_digests = embedded.file_digests
        # The regions of a scene share their file's split value, so a scene is held out whole.
        index = SampleIndex.from_digests([example.label for example in self.examples], self.file_digests)
        self.split_values = index.split_values
        self._training_set = TrainingSet(self.examples, self.digests, index, backbone, threads, progress)
        if backbone.cell_network:  # Without it, inspection crops no buildings.
            reframe_roof_features(embedded.features, self._training_set)

        def embed_views(rows: list[int]) -> np.ndarray:
            query_examples = [self.examples[row] for row in rows]
            digests = [self.digests[row] for row in rows]
            return embed_augmented_views(query_examples, digests, embedded.features[rows], backbone, threads, progress)

        self.feature_client = FeatureClient(
            embedded.features, index.labels, index.split_values, embed_views, index.file_ids
        )
        self._transformer_trainer = TransformerTrainer(self._training_set)
        self._surface_trainer = SurfaceTrainer(self._training_set)
        self._cnn_trainer = CnnTrainer(self._training_set, seed)
        whole_images = [example for example in self.examples if not example.region]
        self._mask_trainer = MaskTrainer(whole_images, backbone, threads, seed)
        self._thread_pools = ThreadpoolController()

    @property
    def sample_count(self) -> int:
        return len(self.examples)

    def handle_request(self, request: Request) -> PartialSums:
        if request.step in MASK_STEPS:
            return self._mask_trainer.handle_request(request)
        if request.step in CNN_STEPS:
            return self._cnn_trainer.handle_request(request)
        # A client with a thread limit shares its CPUs, where BLAS threads spin-wait for each other. So it uses one.
        with self._thread_pools.limit(limits=1 if self._training_set.thread_count else None):
            if request.step == Step.CELL_GRADIENT:
                return self._surface_trainer.handle_request(request)
            sums = self.feature_client.handle_request(request)
            if request.step == Step.SEAL:
                settings = request.get_settings(SealSettings)
                self._add_image_sides(sums, settings)
                if not (self._training_set.backbone.cell_network and settings["block_size"]):
                    return sums
                if settings["recipe"]["rounds"]:
                    sums |= self._surface_trainer.handle_request(request)
            if request.step in (Step.SEAL, Step.LEAST_SQUARES) and self._has_transformer(request):
                sums |= self._transformer_trainer.handle_request(request)
            return sums

    def _has_transformer(self, request: Request) -> bool:
        budget = request.get_settings(BatchSettings)["transformer_budget"]
        return bool(self._training_set.backbone.cell_network and budget)

    def _add_image_sides(self, sums: PartialSums, settings: SealSettings) -> None:
        """Add to each label's entry of `sums` the sum of the logarithms of its images' sides."""
        index = self._training_set.index
        for name, rows in index.group_rows(index.select_rows(settings), settings["labels"]).items():
            log_side = sum(np.log(self.examples[row].read_size()).mean() for row in rows)
            sums[get_class_sum_name(Space.TILES, name)].arrays["log_side"] = np.array([log_side], float)
