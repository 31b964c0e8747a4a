"""What a limit on NMS's candidates costs in AP, and takes in time.

python nms_candidates.py CHECKPOINT IMAGES ANNOTATIONS [BACKEND]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import graphport

FORMS = {
    "on the host, no limit": {"outputs": "decoded"},
    "standard, 3840": {"nms": "standard", "max_candidates": 3840},
    "plain, 1000": {"nms": "plain", "max_candidates": 1000},
    "plain, 2000": {"nms": "plain", "max_candidates": 2000},
}


def main(checkpoint, images, annotations, backend="onnxruntime"):
    with tempfile.TemporaryDirectory() as folder:
        base = graphport.convert(checkpoint, Path(folder, "base"), verify=False)
        for name, options in FORMS.items():
            try:
                bundle = graphport.convert(base, Path(folder, "out"), backend=backend, **options)
            except graphport.RequestError as error:
                print(f"{name}: {error.cause}")
                continue
            command = [sys.executable, "-m", "graphport", "eval", bundle, "--json"]
            command += ["--images", images, "--annotations", annotations, "--threads", "1"]
            metrics = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            seconds = []
            with graphport.load(bundle, threads=1) as predict:
                for image in sorted(Path(images).iterdir())[:20]:
                    start = time.perf_counter()
                    predict(image)
                    seconds.append(time.perf_counter() - start)
            median = 1000 * statistics.median(seconds)
            print(f"{name}: AP {metrics['AP']:.2f}, {median:.1f} ms for an image", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
