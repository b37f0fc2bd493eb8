"""The objects that bootstrapping names, and the descriptions by which the vision-language model recognizes them."""

import re
from collections.abc import Sequence

from skymend_client.datasets.label_files import validate_object_name
from skymend_client.imaging.morphology import get_surface_type
from skymend_common.utils.errors import InputError

MAX_USER_OBJECT_COUNT = 32
MAX_DESCRIPTION_COUNT = 100
"""Of all the user's objects together."""
PROMPT_TEMPLATE = "an aerial photo of {}"
OTHER = "other"

Vocabulary = dict[str, tuple[str, ...]]
"""The descriptions of each object."""

DEFAULT_VOCABULARY: Vocabulary = {
    "roof": (
        "a roof",
        "the roof of a house",
        "a gable roof",
        "a shingle roof",
        "a metal roof",
        "a tiled roof",
        "the flat roof of a building",
    ),
    "road": (
        "an asphalt road",
        "a concrete street",
        "a parking lot",
        "road markings",
        "cracked asphalt pavement",
        "a driveway",
        "a paved path",
        "gray asphalt",
        "a road surface in close up",
        "shadows on a road",
        "the shade of trees on a road",
    ),
    "lawn": (
        "a green lawn",
        "mown grass",
        "dry grass",
        "a backyard with grass",
        "shadows on grass",
        "the shade of trees on grass",
    ),
    OTHER: (
        "trees",
        "a forest",
        "bushes",
        "a garden with shrubs",
        "bare branches",
        "water",
        "muddy flood water",
        "a swimming pool",
        "a car",
        "bare soil",
        "rocks",
        "sand",
        "crops",
        "the sky",
    ),
}


def build_vocabulary(objects: Sequence[str]) -> Vocabulary:
    """Return `DEFAULT_VOCABULARY` with `objects`, each of which is "NAME" or "NAME=DESCRIPTION".

    An object takes over the default descriptions of which it is the subject, so "tree" does not compete with "other". A
    synonym of a default object, such as "grass", replaces it unless that is among `objects` too.
    """
    user_descriptions: dict[str, list[str]] = {}
    for text in objects:
        raw_name, _, description = text.partition("=")
        name = validate_object_name(raw_name, "--object")
        description = description.strip() or " ".join(re.split(r"[\s_-]+", name))
        if not _split_words(description):
            raise InputError(
                f"--object must contain a word, got {text!r}: describe it, as in {name}='solar panels'",
                code="bootstrap_object_without_words",
            )
        user_descriptions.setdefault(name, []).append(description)
    if len(user_descriptions) > MAX_USER_OBJECT_COUNT or len(objects) > MAX_DESCRIPTION_COUNT:
        raise InputError(
            f"--object takes at most {MAX_USER_OBJECT_COUNT} names and {MAX_DESCRIPTION_COUNT} descriptions, "
            f"got {len(user_descriptions)} and {len(objects)}: merge some",
            code="bootstrap_too_many_objects",
        )

    descriptions = {name: list(texts) for name, texts in DEFAULT_VOCABULARY.items()}
    for name, texts in user_descriptions.items():
        if name in DEFAULT_VOCABULARY:
            texts = [text for text in texts if text != name]
        surface_type = get_surface_type(name)
        is_synonym = len(_split_words(name)) == 1 and surface_type not in (OTHER, *user_descriptions)
        if is_synonym and surface_type in descriptions:
            texts = descriptions.pop(surface_type) + texts
        for default_name in DEFAULT_VOCABULARY.keys() & descriptions.keys() if name not in DEFAULT_VOCABULARY else ():
            matches = [text for text in descriptions[default_name] if _has_subject(text, [name, *texts])]
            descriptions[default_name] = [text for text in descriptions[default_name] if text not in matches]
            texts = texts + matches
        descriptions[name] = descriptions.get(name, []) + texts
    return {name: tuple(sorted(set(texts))) for name, texts in descriptions.items() if texts}


def _has_subject(text: str, phrases: Sequence[str]) -> bool:
    """Return whether the subject of `text`, which ends at a preposition, has every word of one of `phrases`."""
    subject = re.split(r" (?:of|on|in|with) ", text)[0]
    return any(set() < _split_words(phrase) <= _split_words(subject) for phrase in phrases)


def _split_words(text: str) -> set[str]:
    """Return the words of `text` in lower case and roughly in the singular."""
    return {re.sub(r"(?<=[sc]h)es$|(?<!s)s$", "", word) for word in re.findall(r"[^\W_]+", text.lower())}
