"""The label of an image: its object and, optionally, its condition."""

from typing import NamedTuple

UNKNOWN = "unknown"
CONDITIONS = {"intact": False, "damaged": True}


class Label(NamedTuple):
    object: str
    damaged: bool | None = None

    def __str__(self) -> str:
        """Return the label's directory. It names partial sums and is hashed into example ids, so it must not change."""
        return self.object if self.damaged is None else f"{self.object}/{'damaged' if self.damaged else 'intact'}"

    @classmethod
    def parse(cls, text: str) -> "Label":
        name, _, condition = text.partition("/")
        return cls(name, CONDITIONS.get(condition))


def enumerate_labels(objects: list[str]) -> list[Label]:
    """Return the three labels of each of `objects`: without a condition, intact and damaged."""
    return [Label(name, damaged) for name in objects for damaged in (None, False, True)]
