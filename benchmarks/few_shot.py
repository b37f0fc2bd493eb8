"""Few-shot learning and out-of-distribution detection, with support from the train splits and queries from the test.

python -m benchmarks.few_shot fast|accurate
"""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.preprocessing import normalize

import skymend
from benchmarks.accuracy import create_tile_recipe, score_head, train_small_head
from benchmarks.measure import DATA_DIRECTORY, measure_skymend
from skymend_client.inference.classification import create_ensemble, embed_images
from skymend_client.inference.embedder import Embedder
from skymend_client.training.adaptation import adapt_model
from skymend_client.training.dataset import scan
from skymend_common.model.backbone import load_backbone

EPISODE_COUNT = 300
TRIAL_COUNT = 30


def load_examples(dataset, split):
    return scan([DATA_DIRECTORY / "pictures" / dataset / split])


def select_labels(examples, labels):
    return [example for example in examples if example.label in labels]


def sample_support(examples, labels, shot_count, rng):
    groups = [select_labels(examples, [label]) for label in labels]
    return [group[index] for group in groups for index in rng.permutation(len(group))[:shot_count]]


def score_model(model, examples):
    _, features = embed_images(model, [example.path for example in examples])
    return score_head(create_ensemble(model) or model.head, features, [example.label for example in examples])


def train_embedding_functions(examples, backbone, recipe):
    """Return the meta-learner's embedding function and its ablations, by name."""
    head = train_small_head(examples, backbone, recipe)
    return {
        "episodes": head.embed_features,
        "no episodes": train_small_head(
            examples, backbone, recipe.model_copy(update={"meta_rounds": 0})
        ).embed_features,
        "plain prototypes": lambda features: normalize(head.projection.standardize_features(features)),
    }


def benchmark_episodes(title, backbone, recipe, tasks):
    """For each (base examples, novel classes) of `tasks`, meta-train on the first, and test on the second."""

    def embed_classes(split, labels):
        groups = [select_labels(load_examples("scenes", split), [label]) for label in labels]
        return np.stack([Embedder(backbone).embed_examples(group).features for group in groups])

    accuracies = {}
    for base_examples, novel_classes in tasks:
        support_pool, query_features = (embed_classes(split, novel_classes) for split in ("train", "test"))
        for name, embed_features in train_embedding_functions(base_examples, backbone, recipe).items():
            queries = np.stack(list(map(embed_features, query_features)))
            for shot_count in (1, 5):
                rng = np.random.default_rng(shot_count)
                episodes = np.array([rng.permutation(len(novel_classes))[:5] for _ in range(EPISODE_COUNT)])
                supports = (rng.choice(support_pool[index], shot_count, replace=False) for index in episodes.flat)
                means = np.stack([support.mean(axis=0) for support in supports])
                episode_prototypes = embed_features(means).reshape(EPISODE_COUNT, 5, -1)
                for class_indices, prototypes in zip(episodes, episode_prototypes, strict=True):
                    is_correct = (queries[class_indices] @ prototypes.T).argmax(axis=2) == np.arange(5)[:, None]
                    accuracies.setdefault(name, {}).setdefault(shot_count, []).append(100 * is_correct.mean())
    for name, values in accuracies.items():
        print(f"5-way, {title}, {name}: {np.mean(values[1]):.1f} at one shot, {np.mean(values[5]):.1f} at five")


def benchmark_novel_classes(model, recipe, classes):
    """Add five of `classes` to `model`, and to the same model trained without episodes."""
    base_test = load_examples("objects", "test")
    scenes_train = load_examples("scenes", "train")
    scenes_test = load_examples("scenes", "test")
    recipe = recipe.model_copy(update={"meta_rounds": 0})
    ablated_head = train_small_head(load_examples("objects", "train"), model.backbone, recipe)
    models = {"episodes": model, "no episodes": replace(model, head=ablated_head)}
    base_accuracies = {name: score_model(variant, base_test) for name, variant in models.items()}
    rng = np.random.default_rng(0)
    results = {name: [] for name in models}
    for _ in range(TRIAL_COUNT):
        novel_classes = [classes[index] for index in rng.permutation(len(classes))[:5]]
        support = sample_support(scenes_train, novel_classes, 5, rng)
        transformer = model.transformer and adapt_model(model.transformer, support)  # Both variants share it.
        for name, variant in models.items():
            adapted = replace(adapt_model(replace(variant, transformer=None), support), transformer=transformer)
            novel_accuracy = score_model(adapted, select_labels(scenes_test, novel_classes))
            results[name].append((novel_accuracy, base_accuracies[name] - score_model(adapted, base_test)))
    for name, values in results.items():
        accuracy, base_loss = np.mean(values, axis=0)
        accuracy_std, _ = np.std(values, axis=0)
        print(
            f"Five classes added with five images each, {name}: {accuracy:.1f} (standard deviation {accuracy_std:.1f});"
            f" the base classes lose {base_loss:.1f}"
        )


def benchmark_novelty(model, dataset):
    percentages = []
    for examples in (load_examples("scenes", "test"), load_examples(dataset, "test")):
        _, features = embed_images(model, [example.path for example in examples])
        predictions = (create_ensemble(model) or model.head).predict_features(features)
        percentages.append(100 * np.mean(predictions.object == "unknown"))
    print(f"Unknown to a model of {dataset}: {percentages[0]:.1f}% of scenes, {percentages[1]:.1f}% of its test split")


def benchmark_second_town(recipe, model_path):
    model = skymend.train(DATA_DIRECTORY / "pictures/roof-collapse/train", model_path, recipe=recipe)
    model = replace(model, surface_head=None)
    tests = {"second": load_examples("roof-collapse-town2", "test"), "first": load_examples("roof-collapse", "test")}
    second_train = load_examples("roof-collapse-town2", "train")
    labels = sorted({example.label for example in second_train})
    rng = np.random.default_rng(0)
    adapted_models = [adapt_model(model, sample_support(second_train, labels, 5, rng)) for _ in range(TRIAL_COUNT)]
    for name, examples in tests.items():
        _, features = embed_images(model, [example.path for example in examples])
        true_labels = [example.label for example in examples]
        before, *after = (
            score_head(create_ensemble(variant) or variant.head, features, true_labels)
            for variant in (model, *adapted_models)
        )
        print(f"Ten images of the second town take the {name} from {before:.1f} to {np.mean(after):.1f}")
    benchmark_novelty(model, "roof-collapse")


def benchmark_adapt_time(model_path, work_directory):
    support_directory = work_directory / "support"
    for example in load_examples("scenes", "train")[:200:8]:
        (support_directory / example.object).mkdir(parents=True, exist_ok=True)
        shutil.copy(example.path, support_directory / example.object)
    empty_cache = {"SKYMEND_CACHE": str(work_directory / "cache")}
    cost = measure_skymend("adapt", model_path, support_directory, "--out", work_directory / "adapted", env=empty_cache)
    print(f"adapt on 25 new images: {cost}")


def main(preset, work_directory):
    recipe = create_tile_recipe(preset)
    backbone = load_backbone(recipe)
    scenes_train = load_examples("scenes", "train")
    classes = sorted({example.label for example in scenes_train})
    tasks = [(select_labels(scenes_train, classes[start::2]), classes[1 - start :: 2]) for start in (0, 1)]
    benchmark_episodes("meta-trained on other scenes", backbone, recipe, tasks)
    benchmark_episodes("meta-trained on objects", backbone, recipe, [(load_examples("objects", "train"), classes)])
    model_path = work_directory / "model"
    data_directory = DATA_DIRECTORY / "pictures/objects/train"
    model = skymend.simulate(data_directory, model_path, drones=4, skew=0.1, recipe=recipe).model
    benchmark_novel_classes(replace(model, surface_head=None), recipe, classes)
    benchmark_novelty(model, "objects")
    benchmark_second_town(recipe, work_directory / "roofs")
    benchmark_adapt_time(model_path, work_directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(sys.argv[1], Path(temporary_directory))
