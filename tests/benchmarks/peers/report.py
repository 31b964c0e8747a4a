"""Writing the measured part of docs/reference/benchmarks.md, and its chart."""

import json
import re
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).resolve().parents[3] / "docs/reference"
RESULTS = Path(__file__).with_name("results.json")
HEADING = "### Results\n"
ONE_THREAD = "one thread"
BLUE = "#2a6fb0"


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
    for row in (row for row in rows if row.missed(vnni)):
        print(f"{row.work} misses its aim: {row.ratio:.2f}x of {row.goal(vnni):.2g}x", row.memory)
    features = "AVX-512" if "avx512f" in cpu else "AVX2"
    lines = [
        f"On {name} ({features}, {'with' if vnni else 'without'} VNNI), with ONNX Runtime "
        f"{version('onnxruntime')} and OpenVINO {version('openvino')}.",
        "",
        "#### Models",
        "",
        "![How many times as fast graphport is](benchmarks.svg)",
        "",
        "| Work | Against | Theirs | Ours | Ratio | AP, theirs and ours |",
        "|---|---|---|---|---|---|",
    ]
    lines += [_line(row, _pair(row.scores)) for row in models]
    lines += ["", "What tuning chose:", ""]
    lines += [f"- {row.work}: {row.tuned}" for row in models if row.tuned]
    lines += ["", "#### Commands", "", "Each pair of figures has theirs first.", ""]
    lines += ["| Work | Against | Theirs | Ours | Ratio | Memory, GB | Result, ms | AP |"]
    lines += ["|---" * 8 + "|"]
    lines += [_line(r, *map(_pair, (r.memory, r.delivered, r.scores))) for r in commands]
    page = DOCS / "benchmarks.md"
    page.write_text(page.read_text().partition(HEADING)[0] + "\n".join([HEADING, *lines, ""]))
    (DOCS / "benchmarks.svg").write_text(chart([r for r in models if r.against != ONE_THREAD]))


def _line(row, *more):
    times = [f"{ms:.3g} ms" if not row.memory else f"{ms / 1000:.3g} s" for ms in row.times]
    return f"| {' | '.join([row.work, row.against, *times, f'{row.ratio:.2f}x', *more])} |"


def _pair(figures):
    return ", ".join(f"{figure:.1f}" for figure in figures or ())


def chart(rows):
    left, step = 240, 26
    unit = 380 / max(row.ratio for row in rows)
    height = step * len(rows) + 44
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{left}" y="20">Times as fast as the other tool</text>',
    ]
    for index, row in enumerate(rows):
        top, length, title = 34 + step * index, row.ratio * unit, escape(row.work)
        parts += [
            f'<text x="{left - 8}" y="{top + 14}" text-anchor="end">{title}</text>',
            f'<rect x="{left}" y="{top}" width="{length:.0f}" height="18" fill="{BLUE}"/>',
            f'<text x="{left + length + 6:.0f}" y="{top + 14}">{row.ratio:.2f}</text>',
        ]
    return "\n".join([*parts, "</svg>", ""])
