import torch

from graphport.plugin import Source
from graphport_torch.claims import checkpoint_keys


def test_each_source_gets_the_keys_that_its_file_has_then(tmp_path):
    file = tmp_path / "model"
    sources = [Source(str(file)) for _ in range(3)]
    for source, key in zip(sources, ("a.weight", "b.weight"), strict=False):
        torch.save({key: torch.ones(1)}, file)
        assert checkpoint_keys(source) == (key,)
    file.write_text("no checkpoint")
    assert [checkpoint_keys(each) for each in sources] == [("a.weight",), ("b.weight",), ()]
