"""Peak memory of `run` on a short and on a long video, with and without --draw.

Fails if the long one takes over 5% more. It runs on Linux.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import SHARED, videos
from support.measuring import measure

PROGRAM = Path(sys.executable).with_name("convert")
COUNTS, MOST_GROWTH = (1000, 10_000), 1.05


def main():
    weights = next((SHARED / "data/weights/scrfd").glob("*500m*.pth"))
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")
        measure(PROGRAM, weights, "--size", 320, "--accept-assumptions", "-o", bundle)
        clips = [videos.write(Path(scratch, f"{n}.mp4"), n, size=(360, 640)) for n in COUNTS]
        for flags in ([], ["--draw", Path(scratch, "drawn")]):
            runs = [measure(PROGRAM, "run", bundle, clip, "--json", *flags) for clip in clips]
            for count, run in zip(COUNTS, runs, strict=True):
                assert run.stdout.count('"frame"') == count
                cost = f"{run.seconds:.0f} s | {run.memory / 1e6:.0f} MB"
                print(f"| {count:,} | {'yes' if flags else 'no'} | {cost} |", flush=True)
            failed |= runs[1].memory > MOST_GROWTH * runs[0].memory
    return failed


if __name__ == "__main__":
    sys.exit(main())
