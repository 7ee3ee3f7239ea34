"""Draws throughput against the fastest peer as an SVG bar chart."""

from collections.abc import Sequence
from html import escape

from benchmarks.results import Run, fastest_peer

_WIDTH, _MARGIN, _BAR_LEFT, _LONGEST_BAR = 760, 24, 200, 380
_ROW, _BAR_HEIGHT, _HEADING = 24, 17, 38
_STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#1f2328}.heading{font-weight:600}"
    ".title{font-size:16px;font-weight:600}.note{fill:#59636e}"
    ".ours{fill:#0969da}.peer{fill:#afb8c1}"
)


def draw_chart(runs: Sequence[Run]) -> str:
    """One group of bars for each workload that a peer ran, all on one scale."""
    groups: dict[str, list[tuple[Run, float]]] = {}
    for run in runs:
        if run.role != "reference" and (peer := fastest_peer(runs, run.workload)):
            groups.setdefault(run.workload, []).append((run, run.throughput / peer.throughput))
    scale = _LONGEST_BAR / max((ratio for bars in groups.values() for _, ratio in bars), default=1)

    title = "Throughput, as a multiple of the fastest peer's"
    y = 32
    shapes = [_text(_MARGIN, y, title, "title")]
    for workload, bars in groups.items():
        y += _HEADING
        shapes.append(_text(_MARGIN, y, workload, "heading"))
        for run, ratio in sorted(bars, key=lambda bar: -bar[1]):
            y += _ROW
            width = round(ratio * scale)
            shapes += [
                _text(_MARGIN, y, run.program),
                f'<rect class="{run.role}" x="{_BAR_LEFT}" y="{y - 13}" width="{width}" '
                f'height="{_BAR_HEIGHT}" rx="2"/>',
                _text(_BAR_LEFT + width + 8, y, f"{ratio:.2f}×", "heading"),
                _text(_BAR_LEFT + width + 58, y, f"{run.throughput:.3g} {run.unit}", "note"),
            ]
    size = f'width="{_WIDTH}" height="{y + _MARGIN}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">',
            f"<title>{title}</title><style>{_STYLE}</style>",
            f'<rect {size} rx="6" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x: int, y: int, text: str, style: str = "label") -> str:
    return f'<text class="{style}" x="{x}" y="{y}">{escape(text)}</text>'
