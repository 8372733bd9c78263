"""The table and the chart of a comparison."""

from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

import matplotlib
from matplotlib.figure import Figure

BEGIN, END = "<!-- bench/compare.py writes from here -->\n", "<!-- to here -->\n"
RATIO_CAP = 3  # so that one weak spot of the peers does not carry the mean


@dataclass(frozen=True)
class Case:
    """Medians, for moeq and for the fastest peer in its fastest mode."""

    format: str
    tokens: int
    ms: float
    peer: str
    peer_ms: float
    gbps: float
    gflops: float
    read_ceiling: float
    arithmetic_ceiling: float

    @property
    def ratio(self) -> float:
        return self.peer_ms / self.ms


def _by_format(cases: list[Case]) -> dict[str, list[Case]]:
    return {case.format: [other for other in cases if other.format == case.format] for case in cases}


def _tokens(case: Case) -> str:
    return "1 token" if case.tokens == 1 else f"{case.tokens} tokens"


def table(cases: list[Case], caption: str) -> str:
    formats = _by_format(cases)
    first = formats[cases[0].format]
    rows = [["Format", *map(_tokens, first), "Best peer", f"GB/s, {_tokens(first[0])}", f"GOP/s, {_tokens(first[-1])}"]]
    rows.append(["---"] * len(rows[0]))
    for format, row in formats.items():
        rows.append(
            [
                format,
                *(f"**{case.ratio:.2f}** ({case.ms:.3g} / {case.peer_ms:.3g})" for case in row),
                ", ".join(dict.fromkeys(case.peer for case in row)),
                f"{row[0].gbps:.1f} ({row[0].gbps / row[0].read_ceiling:.0%})",
                f"{row[-1].gflops:.0f} ({row[-1].gflops / row[-1].arithmetic_ceiling:.0%})",
            ]
        )
    means = (
        geometric_mean(min(case.ratio, RATIO_CAP) for case in same) for same in zip(*formats.values(), strict=True)
    )
    rows.append(["Geometric mean", *(f"**{mean:.2f}**" for mean in means), "", "", ""])
    heading = f"{caption}. Read ceiling: {median(case.read_ceiling for case in cases):.1f} GB/s.\n\n"
    return heading + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def chart(cases: list[Case], caption: str, path: Path) -> None:
    formats = _by_format(cases)
    series = list(zip(*formats.values(), strict=True))
    width = 0.84 / len(series)
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, same in enumerate(series):
        places = [place + (index + 0.5) * width - 0.42 for place in range(len(formats))]
        color = matplotlib.colormaps["Blues"](0.35 + 0.6 * index / max(len(series) - 1, 1))
        bars = axes.bar(places, [case.ratio for case in same], width, label=_tokens(same[0]), color=color)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(formats)), list(formats))
    axes.set_ylabel("Speed over the best peer")
    axes.set_title(caption, fontsize=9)
    axes.margins(x=0.01, y=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(series), loc="upper left", fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "moeq"}):
        figure.savefig(path, metadata={"Date": None})


def write_docs(folder: Path, cases: list[Case], caption: str) -> None:
    page = folder / "performance.md"
    text = page.read_text()
    page.write_text(text[: text.index(BEGIN) + len(BEGIN)] + table(cases, caption) + text[text.index(END) :])
    chart(cases, caption, folder / "performance.svg")
