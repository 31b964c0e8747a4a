"""The golden cases of sizes M to X: `nox -s trained`."""

import pytest

from support import needs_shared
from yolo_world.golden import assert_upstreams_outputs_alone_and_second_in_a_batch


@needs_shared
@pytest.mark.parametrize("name", ["v2_l", "v2_x", "v2_l_clip_large", "v2_l_prompt", "v2_m_seg"])
def test_the_file_gives_upstreams_outputs(name, tmp_path):
    assert_upstreams_outputs_alone_and_second_in_a_batch(name, tmp_path)
