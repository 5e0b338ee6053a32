"""Where torch computes: the device, mixed precision, threads, and torchrun's processes.

Needs:  torch; runs.py and what it needs.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import distributed, nn

from errors import InputError
from runs import WORLD_SIZE

M_TRIM_THRESHOLD = -1  # parameters of glibc's mallopt()
M_MMAP_THRESHOLD = -3


def select_device(name: str) -> torch.device:
    """`auto` is the CPU: these networks are small, and there a resumed run is exact."""
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps is not available on this machine; use --device cpu")
    if name != "cuda":
        return torch.device("cpu" if name == "auto" else name)
    process_count = int(os.getenv("LOCAL_WORLD_SIZE", 1))  # torchrun's, on this machine
    if torch.cuda.device_count() < process_count:
        raise InputError(
            f"--device cuda needs a GPU for each of {process_count} processes, but this machine "
            f"has {torch.cuda.device_count()}; use --device cpu"
        )
    device = torch.device("cuda", int(os.getenv("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)  # or NCCL would put every process on GPU 0
    return device


@cache
def supports_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16. Emulation is 50 times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def enable_mixed_precision(device: torch.device, enabled: bool = True) -> torch.autocast:
    """A context with matrix products in bfloat16, where the hardware supports it."""
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and supports_bf16(device))


@contextmanager
def use_single_torch_thread() -> Iterator[int]:
    """Free the cores for other threads, since torch's idle ones spin. Yields the previous count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield thread_count
    finally:
        torch.set_num_threads(thread_count)


def retain_freed_memory() -> None:
    """glibc returns freed activations to the kernel, and each step then page-faults them in."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # bytes; the largest that glibc accepts
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def wrap_ddp(model: nn.Module, device: torch.device) -> nn.Module:
    """Under torchrun, a wrapper that averages the gradients of all processes."""
    if WORLD_SIZE == 1:
        return model
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def all_reduce_mean(value: float, device: torch.device) -> float:
    """The mean over all processes, so that they all take the same decision to stop."""
    if WORLD_SIZE == 1:
        return value
    total = torch.tensor(value, device=device)
    distributed.all_reduce(total)
    return total.item() / WORLD_SIZE
