"""Stands for a vendor's converter, which runs in an environment of its own."""

import shutil
from importlib.util import find_spec


def convert(model, output):
    shutil.copyfile(model, output)
    return {"has_numpy": find_spec("numpy") is not None, "wrote": output}
