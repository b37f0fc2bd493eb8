"""Finds the images that training cannot use because their object is not one of the fleet's."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from skymend_client.training.dataset import Example
from skymend_common.model.limits import MIN_SAMPLE_COUNT

_MAX_LISTED_NAMES = 5


@dataclass(frozen=True)
class ObjectNameReport:
    has_enough_usable_images: bool = True
    server_detail: str = ""
    """What the server is told. It holds no name and no count, since those describe the owner's data."""
    owner_warning: str = ""


def check_object_names(examples: Iterable[Example], fleet_objects: Sequence[str]) -> ObjectNameReport:
    """Compare the objects of `examples` with `fleet_objects`, which is empty until the server has announced it."""
    counts = Counter(example.object for example in examples)
    unknown_names = [name for name, _ in counts.most_common() if name not in fleet_objects]
    if not fleet_objects or not unknown_names:
        return ObjectNameReport()
    usable_count = sum(counts[name] for name in fleet_objects)
    descriptions = [
        f"{counts[name]} of '{name}'"
        + "".join(f" (rename it to '{match}'?)" for match in get_close_matches(name, fleet_objects, n=1, cutoff=0.7))
        for name in unknown_names[:_MAX_LISTED_NAMES]
    ]
    if len(unknown_names) > _MAX_LISTED_NAMES:
        descriptions.append(f"those of {len(unknown_names) - _MAX_LISTED_NAMES} more names")
    return ObjectNameReport(
        has_enough_usable_images=usable_count >= MIN_SAMPLE_COUNT,
        server_detail=f"{'some of ' if usable_count else ''}its images are unused, since their directory is not named "
        "after one of the fleet's objects: its owner sees which in `skymend drone status`",
        owner_warning=f"images are unused, since the fleet's objects are {', '.join(fleet_objects)}: "
        f"{', '.join(descriptions)}. Rename the directory, or ask the operator to add the object",
    )
