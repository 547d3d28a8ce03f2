"""The little of the CUDA driver API that it takes to run a kernel."""

import ctypes
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p

MAX_DYNAMIC_SHARED_SIZE = 8


class Driver:
    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        # How long the latest kernel took.
        self.milliseconds = 0
        context = c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name, *arguments):
        if code := getattr(self.library, name)(*arguments):
            raise RuntimeError(f"{name} returned {code}")

    def allocate(self, size):
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(size))
        return address

    def upload(self, data):
        address = self.allocate(len(data))
        self.call("cuMemcpyHtoDAsync_v2", address, data, c_size_t(len(data)), None)
        return address

    def download(self, address, size):
        data = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoHAsync_v2", data, address, c_size_t(size), None)
        self.call("cuStreamSynchronize", None)
        return data.raw

    def download_floats(self, address, count):
        return memoryview(self.download(address, 4 * count)).cast("f").tolist()

    def launch(self, ptx, name, grid, threads, shared, arguments):
        module, function = c_void_p(), c_void_p()
        self.call("cuModuleLoadData", byref(module), ptx.encode())
        self.call("cuModuleGetFunction", byref(function), module, name.encode())
        self.call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE, shared)
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self.call("cuLaunchKernel", function, *grid, 1, threads, 1, 1, shared, None, pointers, None)
        start = time.perf_counter()
        self.call("cuStreamSynchronize", None)
        self.milliseconds = 1000 * (time.perf_counter() - start)
