"""The simulated device refuses, delays and counts what a GPU would. The other tests prove nothing without that."""

import pytest
import simulator
import torch

from lightning_compile_metrics import _devices


def ones(*shape, **options):
    return torch.ones(shape, device="sim", **options)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ones(2) + torch.ones(2),
        lambda: torch.stack([ones(), torch.ones(())]),
        lambda: torch.ones(()).add_(ones()),
        lambda: ones(2).numpy(),
    ],
)
def test_a_mix_of_devices_raises(mistake):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        mistake()


@pytest.mark.parametrize("read", [lambda x: x[0].item(), lambda x: x.cpu(), lambda x: x[x > 0], lambda x: x.unique()])
def test_a_host_device_sync_is_counted(read):
    values = ones(3)
    with simulator.watch() as seen:
        read(values)
    assert len(seen.waits) == 1


def test_a_non_blocking_copy_arrives_late():
    copy, event = ones(2).to("cpu", non_blocking=True), torch.Event(simulator.DEVICE)
    event.record()
    assert not event.query() and copy.isnan().all()
    event.synchronize()
    assert copy.tolist() == [1, 1]


@pytest.mark.parametrize("abilities", [_devices.XPU, _devices.MPS])
def test_an_undeclared_device_is_tested_for_float64(abilities):
    with simulator.passing_for(abilities):
        assert _devices.abilities(simulator.DEVICE) == abilities
        del _devices.OTHER_TYPES["sim"]
        assert _devices.abilities(simulator.DEVICE) == _devices.Abilities(has_float64=abilities.has_float64)
