import numpy as np
import pytest

from support import recipe, yolo_world


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """A small v2 checkpoint with a text tower."""
    return yolo_world.save(tmp_path_factory.mktemp("world") / "world.pth")


@pytest.fixture(scope="session")
def embeddings(tmp_path_factory):
    """Three text features for it."""
    path = tmp_path_factory.mktemp("texts") / "three.npy"
    np.save(path, recipe.text_features(3, yolo_world.TEXT_WIDTH))
    return path
