import pytest
import torch
from torch import nn

from graphport.plugin import RequestError
from graphport_torch import load_weights, read_checkpoint


def network(classes=3):
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, classes, 1))


@pytest.fixture
def load(save):
    return lambda module, state, **options: load_weights(
        module, read_checkpoint(save(state)), **options
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_values_arrive_in_the_modules_dtype(save_any, dtype):
    saved, module = network().to(dtype).state_dict(), network()
    summary = load_weights(module, read_checkpoint(save_any(saved)))
    assert summary == "9 tensors loaded, none missing or left over"
    expected = network()
    expected.load_state_dict(saved)
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_all_misfits_are_one_error_and_nothing_is_loaded(load):
    saved, module = network(3).state_dict(), network(80)
    del saved["0.bias"]
    saved.update({f"extra.{index}": torch.ones(1) for index in range(7)})
    with pytest.raises(RequestError) as caught:
        load(module, saved)
    _, mismatched, missing, unexpected = map(str.strip, caught.value.cause.splitlines())
    assert mismatched.startswith("2 of another shape: 2.weight ")
    assert mismatched.endswith("2.bias ([3] in the checkpoint, [80] in the network)")
    assert missing == "1 missing from the checkpoint: 0.bias"
    assert unexpected.startswith("7 not in the network: extra.0, ")
    assert unexpected.endswith("extra.4 and 2 more")
    assert not module[0].weight.equal(saved["0.weight"])


@pytest.mark.parametrize(("known", "fix"), [("2.bias", "3 not 80"), ("other", "Check that")])
def test_advice_supplies_the_next_step(load, known, fix):
    def advise(key, saved, wanted):
        return f"{saved[0]} not {wanted[0]}" if key == known else None

    with pytest.raises(RequestError) as caught:
        load(network(80), network(3).state_dict(), advise=advise)
    assert caught.value.fix.startswith(fix)


def test_ignore_covers_only_keys_that_the_network_lacks(load):
    saved, module = network().state_dict(), network()
    saved["preprocessor.mean"] = torch.ones(3)
    assert load(module, saved, ignore=lambda key: True).startswith(
        "9 tensors loaded, none missing, 1 ignored"
    )
    assert module[0].weight.equal(saved["0.weight"])
    del saved["0.bias"]
    with pytest.raises(RequestError, match="1 missing"):
        load(module, saved, ignore=lambda key: True)


def test_batch_counter_may_be_missing(load):
    saved = network().state_dict()
    del saved["1.num_batches_tracked"]
    assert load(network(), saved).startswith("8 tensors loaded")


@pytest.mark.parametrize(
    ("key", "value"),
    [("0.bias", "nan"), ("0.bias", "-inf"), ("0.bias", "1e300"), ("1.running_mean", "nan")],
)
def test_values_that_are_not_finite(load, key, value):
    saved = network().double().state_dict()
    saved[key][1] = float(value)
    with pytest.raises(RequestError, match=f"NaN or infinity in {key}"):
        load(network(), saved)


def test_buffer_may_hold_infinity(load):
    module = nn.Module()
    module.register_buffer("mask", torch.zeros(2))
    load(module, {"mask": torch.tensor([0, -torch.inf])})
    assert module.mask.tolist() == [0, -torch.inf]


def test_shared_layers_need_equal_values(load):
    def shared():
        return nn.Sequential(*[nn.Linear(2, 2)] * 2)

    assert load(shared(), shared().state_dict()).startswith("4 tensors loaded")
    with pytest.raises(RequestError, match=r"0\.weight and 1\.weight are shared"):
        load(shared(), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).state_dict())


def test_modules_do_not_take_the_keys_for_an_old_release(load):
    class Versioned(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.loaded_version = metadata.get("version")
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    module = Versioned(1, 1)
    load(module, dict(module.state_dict()))
    assert module.loaded_version == 2
