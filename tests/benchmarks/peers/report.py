"""Writing the measured part of docs/performance.md, and its chart."""

import json
import re
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).resolve().parents[3] / "docs"
RESULTS = Path(__file__).with_name("results.json")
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
    #: Of a command: each side's peak in gigabytes, and the most that ours may take.
    memory: tuple | None = None
    most_memory: float | None = None
    #: The milliseconds that each side's model then takes for an image.
    delivered: tuple | None = None

    @property
    def ratio(self):
        return self.times[0] / self.times[1]

    def goal(self, vnni):
        return self.goals and self.goals[not vnni]

    def missed(self, vnni):
        lost = self.scores and self.scores[0] - self.scores[1] > 1
        too_large = self.most_memory and self.memory[1] > self.most_memory
        return bool(self.goals and (self.ratio < self.goal(vnni) or lost or too_large))


def write_report(parts, measured, rows):
    """With the ``rows`` of the part that was ``measured``, and the stored ones of the others."""
    stored = json.loads(RESULTS.read_text()) | {measured: list(map(asdict, rows))}
    RESULTS.write_text(json.dumps(stored, indent=1) + "\n")
    rows = [Row(**row) for part in parts for row in stored.get(part, ())]
    models, commands = ([row for row in rows if bool(row.memory) == kind] for kind in (False, True))
    cpu = Path("/proc/cpuinfo").read_text()
    name, vnni = re.search(r"model name\s*: (.*)", cpu)[1], "vnni" in cpu
    features = "AVX-512" if "avx512f" in cpu else "AVX2"
    lines = [
        f"On {name} ({features}, {'with' if vnni else 'without'} VNNI), with ONNX Runtime "
        f"{version('onnxruntime')} and OpenVINO {version('openvino')}.",
        "",
        "### Models",
        "",
        "![How many times as fast graphport is](performance.svg)",
        "",
        "| Work | Against | Theirs | Ours | Ratio | Aim | AP, theirs and ours |",
        "|---|---|---|---|---|---|---|",
    ]
    lines += [_line(row, vnni, _pair(row.scores)) for row in models]
    lines += ["", "What tuning chose:", ""]
    lines += [f"- {row.work.partition(',')[0]}: {row.tuned}" for row in models if row.tuned]
    lines += ["", "### Commands", "", "Each pair of figures has theirs first.", ""]
    lines += ["| Work | Against | Theirs | Ours | Ratio | Aim | Memory, GB | Result, ms | AP |"]
    lines += ["|---" * 9 + "|"]
    lines += [_line(r, vnni, *map(_pair, (r.memory, r.delivered, r.scores))) for r in commands]
    page = DOCS / "performance.md"
    page.write_text(page.read_text().partition(HEADING)[0] + "\n".join([HEADING, *lines, ""]))
    (DOCS / "performance.svg").write_text(chart(models, vnni))


def _line(row, vnni, *more):
    times = [f"{ms:.1f} ms" if not row.memory else f"{ms / 1000:.3g} s" for ms in row.times]
    aim = f"{row.goal(vnni):.2g}x" if row.goals else ""
    aim += f", {row.most_memory} GB" * bool(row.most_memory) + ", **missed**" * row.missed(vnni)
    return f"| {' | '.join([row.work, row.against, *times, f'{row.ratio:.2f}x', aim, *more])} |"


def _pair(figures):
    return ", ".join(f"{figure:.1f}" for figure in figures or ())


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
