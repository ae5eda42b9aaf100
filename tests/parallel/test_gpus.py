"""Cards, drivers and networks, by stand-ins."""

import os
import socket
import warnings
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch

from composer_ext import machine
from composer_ext.errors import ConfigError
from composer_ext.parallel import gpus, network, runtime
from composer_ext.tensors.threads import worker_thread
from tests.support.ranks import on_ranks

PINNED_KERNELS = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


def card(capability, kernels=PINNED_KERNELS):
    return patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        get_device_capability=lambda index: capability,
        get_device_name=lambda index: "A card",
        get_arch_list=lambda: kernels,
    )


@pytest.mark.parametrize(
    ("capability", "kernels", "refusal"),
    [
        ((8, 9), PINNED_KERNELS, None),
        ((12, 0), [*PINNED_KERNELS, "compute_90"], None),
        ((9, 4), ["gfx942"], None),
        ((12, 0), PINNED_KERNELS, "A card, is sm_120, .* only for sm_50.*\n(Use the current stack|Install a newer)"),
        ((10, 0), PINNED_KERNELS, "is sm_100"),
        ((7, 0), ["sm_75", "sm_120", "compute_120"], "is sm_70.*\nInstall a torch that was built for this card"),
    ],
)
def test_a_card_without_kernels_is_refused_with_the_cure(capability, kernels, refusal):
    with card(capability, kernels):
        if refusal is None:
            assert gpus.has_usable_gpu()
        else:
            with pytest.raises(ConfigError, match=refusal):
                gpus.has_usable_gpu()


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with card((9, 0)), pytest.raises(ConfigError, match="2 ranks, but has 1 GPU.*\nLaunch with `composer -n 1`"):
        gpus.has_usable_gpu()


@pytest.mark.parametrize("warns", [True, False])
def test_an_old_driver_does_not_mean_the_cpu_unless_the_user_says_so(warns, monkeypatch, tmp_path):
    too_old = "CUDA initialization: The NVIDIA driver on your system is too old (found version 11040)."
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(warns and warnings.warn(too_old, stacklevel=1)))
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError(too_old)))
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr(gpus, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if not warns:
        assert not gpus.has_usable_gpu()
        (tmp_path / "nvidia0").touch()
    with pytest.raises(ConfigError, match="too old.*\nUpdate the driver until `nvidia-smi` shows CUDA 12.6"):
        gpus.has_usable_gpu()
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(ConfigError, match="a build for CPUs"):
        gpus.has_usable_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not gpus.has_usable_gpu()


def start_on_a_card():
    os.environ.update(LOCAL_WORLD_SIZE="2")
    del os.environ["OMP_NUM_THREADS"]
    with (
        card((9, 0)),
        patch.multiple(torch.cuda, set_device=Mock(), current_device=lambda: 0, device_count=lambda: 2),
        patch.object(runtime.dist, "initialize_dist"),
        patch.object(machine, "cores", lambda: 6),
    ):
        runtime.Runtime.start("fp32")
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, torch.get_num_threads()


def test_on_a_gpu_fp32_is_not_tf32_and_the_ranks_divide_the_threads():
    assert on_ranks(1, start_on_a_card) == [(False, False, 3)]


def test_a_worker_thread_takes_its_ranks_gpu_before_any_work():
    with patch.object(torch.cuda, "set_device") as set_device, worker_thread("test", torch.device("cuda:3")) as thread:
        assert thread.submit(lambda: set_device.call_args.args).result() == (torch.device("cuda:3"),)


@pytest.mark.parametrize(
    ("master", "own_address", "expected"),
    [("first", "10.1.0.7", "ib0"), ("first", "127.0.0.1", "eth0"), ("127.0.0.1", "127.0.0.1", "lo")],
)
def test_gloo_listens_where_other_machines_can_reach_it(master, own_address, expected, monkeypatch, tmp_path):
    addresses = {"lo": "127.0.0.1", "eth0": "192.168.0.7", "ib0": "10.1.0.7"}
    interfaces = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address)] for name, address in addresses.items()
    }
    (tmp_path / "route").write_text("Iface Destination\nib0 0000010A\neth0 00000000\n")
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(network, "_own_address_towards", lambda host: own_address)
    monkeypatch.setattr(network, "_ROUTES", tmp_path / "route")
    for given in ({}, {"GLOO_SOCKET_IFNAME": "mine"}):
        with patch.dict(os.environ, WORLD_SIZE="16", LOCAL_WORLD_SIZE="8", MASTER_ADDR=master, **given):
            network.choose_gloo_interface()
            assert os.environ["GLOO_SOCKET_IFNAME"] == given.get("GLOO_SOCKET_IFNAME", expected)
