"""Writing the measured part of docs/performance.md, and its chart."""

import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).resolve().parents[3] / "docs"
HEADING = "## Measured\n"
BLUE, ORANGE = "#2a6fb0", "#c8681c"


@dataclass
class Row:
    work: str
    against: str
    #: Milliseconds: theirs, then ours. So are the scores ordered.
    times: tuple
    #: The ratio aimed at, with VNNI and without.
    goals: tuple | None
    scores: tuple | None = None
    tuned: str = ""

    @property
    def ratio(self):
        return self.times[0] / self.times[1]

    def goal(self, vnni):
        return self.goals and self.goals[not vnni]

    def missed(self, vnni):
        lost = self.scores and self.scores[0] - self.scores[1] > 1
        return bool(self.goals and (self.ratio < self.goal(vnni) or lost))


def write_report(rows):
    cpu = Path("/proc/cpuinfo").read_text()
    name, vnni = re.search(r"model name\s*: (.*)", cpu)[1], "vnni" in cpu
    features = "AVX-512" if "avx512f" in cpu else "AVX2"
    lines = [
        f"On {name} ({features}, {'with' if vnni else 'without'} VNNI), with ONNX Runtime "
        f"{version('onnxruntime')} and OpenVINO {version('openvino')}.",
        "",
        "![How many times as fast graphport is](performance.svg)",
        "",
        "| Work | Against | Theirs | Ours | Ratio | Aim | AP, theirs and ours |",
        "|---|---|---|---|---|---|---|",
    ]
    for row in rows:
        times = [
            f"{ms:.1f} ms" if row.times[0] < 1000 else f"{ms / 1000:.2f} s" for ms in row.times
        ]
        aim = f"{row.goal(vnni):g}x{', **missed**' * row.missed(vnni)}" if row.goals else ""
        scores = ", ".join(f"{score:.1f}" for score in row.scores or ())
        cells = [row.work, row.against, *times, f"{row.ratio:.2f}x", aim, scores]
        lines.append(f"| {' | '.join(cells)} |")
    lines += ["", "What tuning chose:", ""]
    lines += [f"- {row.work.partition(',')[0]}: {row.tuned}" for row in rows if row.tuned]
    page = DOCS / "performance.md"
    page.write_text(page.read_text().partition(HEADING)[0] + "\n".join([HEADING, *lines, ""]))
    (DOCS / "performance.svg").write_text(chart(rows, vnni))


def chart(rows, vnni):
    left, step = 240, 26
    unit = 380 / max(max(row.ratio, row.goal(vnni) or 0) for row in rows)
    height = step * len(rows) + 44
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{left}" y="20">Times as fast as the peer. A black mark is the aim.</text>',
    ]
    for index, row in enumerate(rows):
        top, length, goal = 34 + step * index, row.ratio * unit, (row.goal(vnni) or 0) * unit
        title, colour = escape(row.work.replace("`", "")), ORANGE if row.missed(vnni) else BLUE
        parts += [
            f'<text x="{left - 8}" y="{top + 14}" text-anchor="end">{title}</text>',
            f'<rect x="{left}" y="{top}" width="{length:.0f}" height="18" fill="{colour}"/>',
            f'<text x="{left + max(length, goal) + 6:.0f}" y="{top + 14}">{row.ratio:.2f}</text>',
            *[f'<rect x="{left + goal:.0f}" y="{top - 2}" width="2" height="22"/>'] * bool(goal),
        ]
    return "\n".join([*parts, "</svg>", ""])
