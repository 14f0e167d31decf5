"""Kernels run on the CPU from their own source."""

import numpy as np
import pytest

pytest.importorskip("simgpu", reason="needs the simulated GPU: tests/simgpu/run")
cp = pytest.importorskip("cupy")

KERNELS = r"""
typedef unsigned char byte;
typedef unsigned long long uint64_t;

extern "C" __global__ void unshuffle(const byte *in, byte *out, long long size, int width) {
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += gridDim.x * blockDim.x)
    out[i] = in[i % width * (size / width) + i / width];
}

extern "C" __global__ void total(const byte *in, uint64_t *out) {
  extern __shared__ unsigned partial[];
  unsigned sum = in[blockIdx.x * blockDim.x + threadIdx.x];
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x < blockDim.x / 32) atomicAdd(out, (uint64_t)partial[threadIdx.x]);
}

template <class T> __global__ void gather(const T *const *table, T *out) {
  out[threadIdx.x] = *table[threadIdx.x];
}
"""

OPERATIONS = {
    "arithmetic": lambda x: x * 2 + 1,
    "cast": lambda x: x.astype("f4"),
    "half and complex": lambda x: x.astype("f2").astype("c8"),
    "strided copy": lambda x: x[::2, ::-3].T.copy(),
    "take": lambda x: x[[3, 1, 4]],
    "mask": lambda x: x[x > 128],
    "sum": lambda x: x.sum(),
    "max": lambda x: x.max(axis=0),
    "argmin": lambda x: x.argmin(axis=1),
    "cumsum": lambda x: x.cumsum(),
    "concatenate": lambda x: cp.get_array_module(x).concatenate([x] * 10),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_generated_kernels_agree_with_numpy(data, name):
    host = data[:6000].astype("i4").reshape(60, 100)
    cp.testing.assert_array_equal(OPERATIONS[name](cp.asarray(host)), OPERATIONS[name](host))


def test_a_grid_stride_kernel(data, zeros):
    host, target = data[:65536], zeros(65536)
    arguments = (cp.asarray(host), target, host.size, np.int32(4))
    cp.RawKernel(KERNELS, "unshuffle")((4,), (32,), arguments)
    cp.testing.assert_array_equal(target, host.reshape(4, -1).T.ravel())


def test_shared_memory_shuffles_and_atomics(data):
    host, total = data[:65536], cp.zeros(1, "u8")
    cp.RawKernel(KERNELS, "total")((256,), (256,), (cp.asarray(host), total), shared_mem=32)
    assert total.item() == host.sum()


def test_source_that_only_the_cpu_compiler_accepts_is_refused():
    with pytest.raises(cp.cuda.compiler.CompileException):
        cp.RawKernel('extern "C" __global__ void f() { throw 1; }', "f").compile()


def test_a_bad_access_fails_the_next_wait_once(data, zeros):
    module = cp.RawModule(code=KERNELS, name_expressions=["gather<int>"])
    values, target = cp.asarray(np.array([5, 6], "i4")), cp.empty(1, "i4")
    with cp.cuda.Device(1):
        elsewhere = zeros(4)

    def gather(address):
        table = cp.asarray([address], "u8")
        module.get_function("gather<int>")((1,), (1,), (table, target))
        return target.item()

    for address, error in [
        (data.ctypes.data, "IllegalAddress"),
        (elsewhere.data.ptr, "IllegalAddress"),
        (values.data.ptr + 1, "MisalignedAddress"),
    ]:
        with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match=error):
            gather(address)
    assert gather(values.data.ptr + 4) == 6
