import pytest

from support.samples import write_images


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Twelve images, alone in a folder that tests must not change."""
    return write_images(tmp_path_factory.mktemp("samples") / "val", 12)
