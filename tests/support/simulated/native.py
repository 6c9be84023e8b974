"""Builds and loads runtime.cpp, and shows what its allocators have counted."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import torch

LIBRARY = "SIMULATED_DEVICE_LIBRARY"  # the environment variable that leads a test's children to it


class Usage(ctypes.Structure):
    """In bytes. An allocation that would pass `capacity` raises `torch.OutOfMemoryError`."""

    _fields_ = [(name, ctypes.c_int64) for name in ("used", "peak", "capacity", "allocations")]

    def take_peak(self):
        """The peak since the last call."""
        peak, self.peak = self.peak, self.used
        return peak


def compiler():
    return shutil.which("g++")


def build(library: Path):
    root, partial = Path(torch.__file__).parent, library.with_suffix(f".{os.getpid()}")
    command = [compiler(), Path(__file__).with_name("runtime.cpp"), "-std=c++20", "-shared", "-fPIC", "-o", partial]
    subprocess.run([*command, f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"], check=True)
    partial.replace(library)


def _library():
    return ctypes.CDLL(os.environ[LIBRARY])


def load():
    _library().register_device()


def device_memory():
    return Usage.in_dll(_library(), "device_usage")


def pinned_memory():
    return Usage.in_dll(_library(), "pinned_usage")


class Runtime:
    """What `torch.cuda.cudart()` gives."""

    def cudaHostRegister(self, address, size, flags):
        _library().pin(ctypes.c_void_p(address), ctypes.c_int64(size))
        return 0

    def cudaHostUnregister(self, address):
        _library().unpin(ctypes.c_void_p(address))
        return 0
