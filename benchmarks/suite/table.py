"""A case's results, and their Markdown tables."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from benchmarks.measure import Cost

_HEADER = "Case", "Input", "Seconds", "CPU seconds", "Peak MB", "Growth: CPU, memory", "Peer", "Peer's time over ours"


@dataclass
class Row:
    """Each list holds the small size, and then the large one. The field names are the keys of `--json`."""

    subject: str
    case: str
    unit: str = ""
    counts: list[int] = field(default_factory=list)
    costs: list[Cost | None] = field(default_factory=list)
    peer: str = ""
    peer_costs: list[Cost | None] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def format_cells(self) -> list[str]:
        growth = ""
        if len(self.costs) == 2 and all(self.costs):
            small, large = self.costs
            growth = f"{large.cpu_seconds / max(small.cpu_seconds, 1e-3):.1f}, {large.peak_mb / small.peak_mb:.1f}"
        pairs = zip(self.costs, self.peer_costs, strict=False)
        return [
            self.case,
            f"{' / '.join(f'{count:,}' for count in self.counts)} {self.unit}".strip(),
            _format_sizes(cost and cost.seconds for cost in self.costs),
            _format_sizes(cost and cost.cpu_seconds for cost in self.costs),
            _format_sizes(cost and cost.peak_mb for cost in self.costs),
            growth,
            self.peer and f"{self.peer}: {_format_sizes(cost and cost.seconds for cost in self.peer_costs)} s",
            _format_sizes(cost and peer_cost and peer_cost.seconds / cost.seconds for cost, peer_cost in pairs),
        ]


def format_markdown(rows: list[Row]) -> str:
    lines = []
    for subject in dict.fromkeys(row.subject for row in rows):
        table = [_HEADER, ["---"] * len(_HEADER), *(row.format_cells() for row in rows if row.subject == subject)]
        lines += ["", f"### {subject.capitalize()}", "", *(f"| {' | '.join(cells)} |" for cells in table)]
    if failures := [f"- {row.case}: {failure}" for row in rows for failure in row.failures]:
        lines += ["", "### Failures", "", *failures]
    return "\n".join(lines)


def _format_sizes(values: Iterable[float | None]) -> str:
    return " / ".join(
        "failed" if value is None else f"{value:.{0 if value >= 10 else 1 if value >= 1 else 2}f}" for value in values
    )
