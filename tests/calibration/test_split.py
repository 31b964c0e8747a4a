"""The split between the inputs that calibrate and those that measure."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import graphport
from graphport import RequestError, VerificationError
from graphport.pipeline import resolve
from graphport.plugin import Capabilities, Request, Source, load_plugins
from graphport_quantize.samples import gather

pytestmark = pytest.mark.usefixtures("lab")


def split(**options):
    registry = load_plugins()
    source, request = Source("toy:plain"), Request(options)
    with resolve(registry, source, request, Path(), capabilities=Capabilities()) as job:
        return gather(registry, job.conversion, job.adapter, hold_out=True), job.adapter


def marks(feeds):
    return {feed["images"].tobytes() for feed in feeds}


def holdout_marks(samples, adapter):
    return marks(adapter.network_feed(adapter.prepare(item)) for item in samples.holdout)


def test_a_third_calibrates_and_no_copy_is_on_the_other_side(photos, tmp_path):
    for photo in photos:
        shutil.copy(photo, tmp_path / f"copy of {photo.name}")
    samples, adapter = split(images=[photos[0].parent, tmp_path])
    seen, unseen = marks(samples.calibration), holdout_marks(samples, adapter)
    assert (len(samples.calibration), len(samples.holdout), len(seen | unseen)) == (4, 8, 12)
    assert split(images=[photos[0].parent, tmp_path])[0].holdout == samples.holdout
    assert split(images=photos, seed=1)[0].holdout != split(images=photos)[0].holdout


def test_too_few_images(photos):
    with pytest.raises(VerificationError, match="7 different ones are not enough"):
        split(images=photos[:7])
    with pytest.raises(RequestError, match="--count of at most 8"):
        split(images=photos, count=9)


def test_images_that_are_among_the_stored_samples_do_not_count_as_unseen(photos, tmp_path):
    path = tmp_path / "set.h5"
    graphport.write_dataset("toy:plain", path, format="tensorrt-h5", images=photos[:5])
    samples, _ = split(calibration=path, images=photos)
    assert (len(samples.calibration), sorted(samples.holdout)) == (5, photos[5:])
    with pytest.raises(VerificationError, match="Only 1 different"):
        split(calibration=path, images=photos[:6])


def test_stored_samples_alone_are_split_and_become_images_again(photos, tmp_path):
    path = tmp_path / "set"
    graphport.write_dataset("toy:plain", path, format="vacc-npz", images=photos)
    samples, adapter = split(calibration=path)
    whole = marks(adapter.network_feed(adapter.prepare(photo)) for photo in photos)
    assert len(samples.calibration) == 4
    assert holdout_marks(samples, adapter) == whole - marks(samples.calibration)
    assert np.asarray(samples.holdout[0]).dtype == np.uint8
