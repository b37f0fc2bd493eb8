"""The tuned constants of the head's algorithms. Those that a user may set are in `Recipe`.

"The benchmark sets" below are `objects`, `scenes`, `roof-collapse`, `roof-collapse-town2`, `road-tiles` and
`roof-rust`, which docs/benchmarks/learning.md describes.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class ClusteringConfig:
    """Standardization, and the clusters of a support set. Chosen on the train splits of the benchmark sets."""

    min_relative_variance: float = 0.05
    """Relative to the median. Without it, a channel that was inactive in training would dominate once it activates."""
    samples_per_cluster: int = 20


@dataclass(frozen=True)
class DiscriminantConfig:
    """The linear discriminants of objects and conditions. Chosen on the train splits, with locations held out."""

    ridge_penalty: float = 1.0
    """Relative to the mean squared distance of a sample from its label's mean."""
    penalty_per_noise_ratio: float = 0.25
    """Smaller weights need less release noise."""
    min_within_variance: float = 0.05
    block_correlation: float = 0.5
    """The typical correlation between the scores of two covariance blocks, which sealed totals do not give."""
    max_object_logit_gap: float = 6.0
    """At a typical label's mean. It sets a head's influence in the ensemble."""
    max_logit_per_log_count: float = 0.9
    """Bounds the damage logit at a label's mean, so that a few separable samples do not give certainty."""
    leverage_exponent: float = 2.5
    """The damage logits are multiplied by one minus the mean leverage, to this power, to undo in-sample optimism."""


@dataclass(frozen=True)
class ReleaseNoiseConfig:
    """The noise on a model's tensors. Chosen by the membership benchmark on `objects` and `roof-collapse`.

    A shift is the largest distance by which one image moves a tensor, in standard deviations of the noise.
    """

    max_weights_per_image: float = 3.0
    """The weights get noise once they outnumber the images by this factor."""
    max_noise_ratio: float = 12.0
    """The upper bound on the squared norm of that noise, relative to that of the weights."""
    mean_shift: float = 0.6
    min_label_count: int = 60
    """A smaller label gets the noise of this many images, since more would leave nothing of its mean."""
    variance_shift: float = 0.4
    min_scale_count: int = 300
    """The same for the scale of the features."""


@dataclass(frozen=True)
class MetaLearnerConfig:
    """The metric, its episodes and its prototypes. Chosen on the train splits of the benchmark sets."""

    residual_scale: float = 0.003
    """Lets the hidden layer share one learning rate with the feature scale."""
    within_cluster_cosine: float = 0.5
    """The typical cosine similarity between two samples of one cluster."""

    episodes_per_round: int = 4
    queries_per_episode: int = 96
    max_query_images: int = 800
    """Over one batch. Each costs one more pass of the backbone."""
    episode_logit_scale: float = 15.0
    cross_image_fraction: float = 0.5
    """The fraction of queries whose support sample is another image of their label, instead of their own image."""
    server_momentum: float = 0.7
    server_gradient_weight: float = 0.3

    min_mean_variance: float = 0.05
    """The lower bound on the mean within-cluster variance."""
    margin_weight: float = 2.0
    """How much a margin over the second-best object lowers the novelty score."""
    max_label_margin: float = 0.05
    """The margin that counts with one prototype per label, where even noise can lie far nearer to one object."""
    single_object_margin: float = 0.15
    """The margin assumed where the model has only one object."""
    novelty_prior_count: int = 30
    """The novelty limit grows by this over the sample count, since moments of few samples inflate the novelty score."""


@dataclass(frozen=True)
class EpisodeViewConfig:
    """The augmentation of the episodes' queries. Chosen on the train splits of `objects` and `scenes`."""

    max_log_scale: float = 0.3
    max_shift_fraction: float = 0.1
    log_contrast_std: float = 0.2
    """For both the gamma and the contrast."""
    log_exposure_std: float = 0.15
    log_white_balance_std: float = 0.05


@dataclass(frozen=True)
class TransformerHeadConfig:
    """The head on pooled cell features. Chosen on the train splits of the benchmark sets, with locations held out."""

    discriminants: DiscriminantConfig = DiscriminantConfig(ridge_penalty=0.8, max_object_logit_gap=15.0)
    object_weight: float = 0.7
    """The weight of its object logits in the ensemble. The small network's head gets the remainder."""
    damage_weight: float = 0.65


@dataclass(frozen=True)
class NovelClassConfig:
    """Few-shot addition of classes. Fitted on the train splits of `objects` and `scenes`, with locations held out.

    The threshold coefficients were fitted so that the base classes lose about one point of accuracy.
    """

    support_penalty: float = 0.03
    negative_penalty: float = 0.05
    shared_score_fraction: float = 0.3
    """Support images share a site and a camera, so this fraction of each score stands for "any novel class"."""
    base_cosine_weight: float = 0.5
    """The weight of a base prototype's cosine against a novel class. The regression accounts for the remainder."""
    min_threshold: float = 0.18
    threshold_per_log_shot: float = 0.1
    threshold_per_log_class: float = 0.055
    max_threshold: float = 0.65
    min_threshold_sigmas: int = 2
    """The threshold is at least this many standard deviations of a random embedding's score."""
    max_noise_floor: float = 0.45
    """The upper bound on that minimum. Near 1, not even a support image would pass."""
    max_rotated_images_per_object: int = 20
    """More support images than this cover enough headings without rotated copies."""


@dataclass(frozen=True)
class FblsConfig:
    """The FBLS and its calibration. Chosen on the train splits of the benchmark sets that have damage labels."""

    relative_rule_width: float = 0.15
    """The squared width of a Gaussian rule, as a fraction of the mean squared distance from a label's mean."""
    rule_direction_count: int = 16
    """A rule's center is a condition's prototype, moved along this many leading directions of the public reference."""
    relative_rule_offset: float = 0.3
    """The squared length of that move, as the same fraction."""
    node_scale: float = 0.3
    """The scale of the rule outputs and enhancement nodes, relative to the direct links."""
    node_curvature: float = 0.005
    """The assumed variance of the nodes along a search direction, which sets their step size."""
    support_weight: float = 3.0
    """The weight of a support sample in the incremental update."""
    precision_per_sample: float = 0.003
    """The assumed eigenvalue of A'A per training sample, which limits that update."""
    min_relative_variance: float = 0.1
    """As in `ClusteringConfig`, for the direct links."""
    leverage_exponent: float = 1.35
    """Maps the squared norm of the direct links to the relative leverage that the Gram matrix would give."""


@dataclass(frozen=True)
class SurfaceHeadConfig:
    """The classifier of cells. Chosen on `whole-scenes/surfaces` with each scene held out in turn, on houses of the
    `roof-collapse` train split pasted on grass, and on model-labelled points of `survey`."""

    label_smoothing: float = 0.1
    weak_label_noise: float = 0.5
    """The prior probability that a cell with a weak label shows another object."""
    background_weight: float = 0.08
    """The total weight of the background class, relative to that of one object."""
    class_prior_cell_count: int = 50
    """A class with this many cells gets half of its weight, so that a few cells cannot dominate."""
    input_noise: float = 0.3
    """The standard deviation of the training noise on each input."""
    input_scale: float = 11.3
    """The root mean squared norm of the inputs in training."""
    initial_weight_scale: float = 0.3
    """Multiplies the initial hidden weights, whose random part would otherwise outlast the rounds."""
    output_rate_factor: float = 2.0
    """The learning rate of the biases and the output weights, relative to that of the hidden weights."""
    max_cells_per_round: int = 24_000
    """Over one batch. Each round draws a new sample."""
    replay_cell_count: int = 4000
    """The number of Gaussian samples per round that stand in for the cells of absent batches."""
    closed_form_logit_gap: float = 4.0
    """At a typical class's mean. It matches the confidence of a head that was trained with smoothing and noise."""
    adam_betas: tuple[float, float] = (0.7, 0.95)
    weight_decay: float = 0.3

    max_novelty: float = 1.7
    """A cell is unknown beyond this multiple of the training cells' mean squared reconstruction error."""
    max_principal_novelty: float = 3.0
    """The same for a head of model format 2, whose principal components leave a smaller error."""
    novelty_logit_scale: float = 4.0
    min_residual_variance: float = 0.25
    """The lower bound on that mean error, which a small or uniform training set underestimates."""


CLUSTERING_CONFIG = ClusteringConfig()
DISCRIMINANT_CONFIG = DiscriminantConfig()
RELEASE_NOISE_CONFIG = ReleaseNoiseConfig()
META_LEARNER_CONFIG = MetaLearnerConfig()
EPISODE_VIEW_CONFIG = EpisodeViewConfig()
TRANSFORMER_HEAD_CONFIG = TransformerHeadConfig()
NOVEL_CLASS_CONFIG = NovelClassConfig()
CLUSTER_NOVEL_CLASS_CONFIG = NovelClassConfig(
    support_penalty=0.1,
    base_cosine_weight=0.6,
    min_threshold=0,
    threshold_per_log_shot=0.065,
    threshold_per_log_class=0.04,
    max_threshold=0.3,
)
"""For a head of model format 1 or 2, whose prototypes are clusters and give higher cosines than labels do."""
FBLS_CONFIG = FblsConfig()
SURFACE_HEAD_CONFIG = SurfaceHeadConfig()
