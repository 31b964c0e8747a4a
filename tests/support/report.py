"""Running the snippet of a bundle's report."""

import html
import os
import re
import shutil
import tempfile
from pathlib import Path


def run_snippet(bundle, photo):
    """Returns its variables."""
    page = bundle.file("report.html").read_text(encoding="utf-8")
    code = html.unescape(re.search(r'<pre id="snippet">(.*?)</pre>', page, re.S)[1])
    assert "graphport" not in code
    variables, home = {}, Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(shutil.copytree(bundle.path, folder, dirs_exist_ok=True))
        try:
            shutil.copy(photo, "photo.jpg")
            exec(code, variables)
        finally:
            os.chdir(home)
    return variables
