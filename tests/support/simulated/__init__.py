"""A second device for the tests. It computes real values on the CPU, under the rules of CUDA and NCCL.

A process cannot get rid of it again, so only a test's children call `install`. docs/gpus.md says what it covers.
"""

import os

import torch

from tests.support.simulated import batch_norm, collectives, kernels, native, streams

DEVICE = "sim"


class DeviceModule:
    """`torch.sim`, the counterpart of `torch.cuda`."""

    Stream, Event, cudart = streams.Stream, streams.Event, native.Runtime
    stream, current_stream = staticmethod(streams.use), staticmethod(streams.current)

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 2  # each process has one to itself, under any index

    def current_device(self):
        return 0

    def set_device(self, device):
        pass

    def synchronize(self, device=None):
        streams.main.synchronize("device")

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed(self, seed):
        kernels.generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return kernels.generator.get_state()

    def set_rng_state(self, state, device=None):
        kernels.generator.set_state(state)


def install():
    """Make it this process's accelerator."""
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, DeviceModule())
    native.load()
    # After a fork, torch makes its thread pool anew on first use, and the two devices' autograd threads would race to.
    torch.set_num_threads(torch.get_num_threads())
    torch.accelerator.current_stream = streams.current
    torch.accelerator.empty_cache = lambda: None  # it caches nothing, and torch would look for a caching allocator
    kernels.register()
    batch_norm.register()
    collectives.register(DEVICE)
    _introduce_to_accelerate()


def _introduce_to_accelerate():
    """It distributes only over the devices of a list of its own."""
    from accelerate import DistributedType, PartialState

    def backend(*_):
        several = torch.distributed.is_initialized()
        return (collectives.BACKEND, DistributedType.MULTI_GPU) if several else (None, DistributedType.NO)

    PartialState._prepare_backend = backend
    os.environ.update(ACCELERATE_TORCH_DEVICE=f"{DEVICE}:0", ACCELERATE_BYPASS_DEVICE_MAP="true")
