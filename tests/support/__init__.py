"""What several test modules share."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
SHARED = Path(os.environ.get("GRAPHPORT_SHARED", ROOT.parent / "shared"))
PHOTOS = sorted((ROOT / "plugins/vision/graphport_vision/photos").glob("*.jpg"))

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"no reference data in {SHARED}")
