"""The steps of the training protocol, and the JSON settings that a request for each one carries."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, TypedDict

from skymend_common.utils.errors import FleetError


class Step(StrEnum):
    """One kind of request. The values are sent to clients and recorded in each drone's ledger, so they must not change.

    A request from a newer server may name another step, so a received step is a `str` that compares equal to a member.
    """

    LABEL_COUNTS = "census"
    SEAL = "seal"
    EPISODES = "episodes"
    LEAST_SQUARES = "least-squares"
    CELL_GRADIENT = "cell-gradient"
    SCORE = "score"

    MASK_COUNT = "mask-count"
    MASK_STATISTICS = "mask-survey"
    MASK_TRAIN = "mask-train"
    MASK_EVALUATE = "mask-tally"

    CNN_TRAIN = "cnn-train"
    CNN_SCORE = "cnn-score"

    PRIVATE_LABEL_COUNTS = "private.census"
    PRIVATE_CENTER = "private.centre"
    PRIVATE_SCALE = "private.spread"
    PRIVATE_PROTOTYPES = "private.prototypes"
    PRIVATE_GRADIENT = "private.descent"


MASK_STEPS = frozenset({Step.MASK_COUNT, Step.MASK_STATISTICS, Step.MASK_TRAIN, Step.MASK_EVALUATE})
CNN_STEPS = frozenset({Step.CNN_TRAIN, Step.CNN_SCORE})
STAGE_NAMES: Mapping[str, str] = {
    Step.EPISODES: "meta-learner",
    Step.LEAST_SQUARES: "FBLS",
    Step.CELL_GRADIENT: "surfaces",
    Step.MASK_TRAIN: "masks",
    Step.CNN_TRAIN: "CNN",
    Step.PRIVATE_GRADIENT: "private",
}
"""The user-facing name of each step that runs in FedAvg rounds."""


class UnknownStepError(FleetError):
    """The server requested a step that this client does not implement."""

    def __init__(self, step: str) -> None:
        message = f"the server requested the unknown step {str(step)!r}: upgrade Skymend on this drone"
        super().__init__(message, code="training_step_unknown")


class RoundSettings(TypedDict):
    round: int
    """The FedAvg round, from 1. The federation adds it to each request."""


class LabelSettings(TypedDict):
    labels: list[str]
    """The admitted labels, as `str(label)`."""
    held_out: float
    """The fraction of images that is reserved for scoring."""


class RunSettings(LabelSettings):
    seed: int


class BatchSettings(RunSettings):
    """These and `held_out` select a drone's samples, so each batch keeps the values that it was sealed with."""

    client_count: int
    """The number of drones that divide the batch's views and episode queries."""
    transformer_budget: int
    """The number of images that each drone embeds with the transformer."""


class CellSettings(BatchSettings):
    recipe: dict[str, Any]
    """The fields of a `SurfaceRecipe`."""


class SealSettings(CellSettings):
    block_size: int
    """The side of the largest covariance block. 0 seals the label counts alone."""


class EpisodeSettings(BatchSettings, RoundSettings):
    pass


class LeastSquaresSettings(BatchSettings, RoundSettings):
    problems: dict[str, dict[str, float]]
    """By the name of a partial sum: the sample weight of each label that it covers."""
    rounds: int


class CellGradientSettings(CellSettings, RoundSettings):
    pass


class ScoreSettings(LabelSettings):
    head: dict[str, Any]
    """The head's JSON metadata. Its tensors are in the request's arrays."""


class CnnScoreSettings(ScoreSettings):
    tile_px: int


class CnnTrainSettings(RunSettings, RoundSettings):
    recipe: dict[str, Any]
    """The fields of a `CnnRecipe`."""
    counts: list[int]
    """The sample count of each label."""
    tile_px: int


class MaskCountSettings(TypedDict):
    objects: list[str]


class MaskStatisticsSettings(MaskCountSettings):
    recipe: dict[str, Any]
    """The fields of a `MaskRecipe`."""


class MaskEvaluateSettings(MaskStatisticsSettings):
    pictures: list[int]
    """The federation's mask count for each object."""
    cracks: list[bool]
    """Whether each object's decoder is one of cracks."""


class MaskTrainSettings(MaskEvaluateSettings, RoundSettings):
    rounds: int
    steps: list[int]
    """The optimizer steps per round for each object."""


class PrivateGradientSettings(LabelSettings, RoundSettings):
    pass


SETTINGS_TYPES: Mapping[Step, type] = {
    Step.LABEL_COUNTS: LabelSettings,
    Step.SEAL: SealSettings,
    Step.EPISODES: EpisodeSettings,
    Step.LEAST_SQUARES: LeastSquaresSettings,
    Step.CELL_GRADIENT: CellGradientSettings,
    Step.SCORE: ScoreSettings,
    Step.MASK_COUNT: MaskCountSettings,
    Step.MASK_STATISTICS: MaskStatisticsSettings,
    Step.MASK_TRAIN: MaskTrainSettings,
    Step.MASK_EVALUATE: MaskEvaluateSettings,
    Step.CNN_TRAIN: CnnTrainSettings,
    Step.CNN_SCORE: CnnScoreSettings,
    Step.PRIVATE_LABEL_COUNTS: LabelSettings,
    Step.PRIVATE_CENTER: LabelSettings,
    Step.PRIVATE_SCALE: LabelSettings,
    Step.PRIVATE_PROTOTYPES: LabelSettings,
    Step.PRIVATE_GRADIENT: PrivateGradientSettings,
}
"""The settings that a client receives with each step."""
