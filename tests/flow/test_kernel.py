"""`Kernel`, and kernels in CUDA C."""

import pickle
import re

import numpy as np
import pytest

import gds_store as gs
from gds_store.flow.offload import cuda_c
from gds_store.flow.offload.batch import Batch
from gds_store.flow.offload.cuda_c import Parameter
from gds_store.flow.offload.local import local_processor
from tests import support
from tests.flow.offloading import mapped

BODY = "{ long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x; if (i < n) out[i] = %s; }"
ADD = f"""
typedef float real;
extern "C" __global__ void add(const real* __restrict__ a, const int* b, real* out, long long n)
{BODY % "a[i] + b[i]"}
"""
TRIPLE = f"""
namespace mine {{
template <class T> __global__ void triple(const T* a, double* const out, size_t n)
{BODY % "3.0 * a[i]"}
}}
"""
PLAIN = f"__global__ void plain(const long long* a, long long* out, int n) {BODY % 'a[i]'}"


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: gs.Kernel(), TypeError, "needs a function"),
        (lambda: gs.Kernel(gpu=ADD), TypeError, "gpu must be a function"),
        (lambda: gs.Kernel.from_cuda(ADD, "add", cpu=1), TypeError, "cpu must be a function"),
        (lambda: gs.Kernel.from_cuda(ADD.encode(), "add"), TypeError, "source"),
        (lambda: gs.Kernel.from_cuda("add", ADD), ValueError, "name"),
        (lambda: gs.Kernel.from_cuda(ADD, "add)>; //"), ValueError, "name"),
        (lambda: gs.Kernel.from_cuda(ADD, "add", out_dtype="real"), TypeError, "real"),
    ],
)
def test_bad_arguments_are_refused(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_each_processor_runs_its_own_function(cupy):
    kernel = gs.Kernel(
        gpu=lambda x: [isinstance(x, cupy.ndarray)], cpu=lambda x: [-isinstance(x, np.ndarray)]
    )
    assert mapped([0], kernel, devices=["cuda"]).collect() == [True]
    assert mapped([0], kernel, devices=["cpu"]).collect() == [-1]


def test_a_flow_with_a_closure_runs_in_another_process(tmp_path):
    step = 5
    flow = mapped([1, 2], lambda x: x + step, devices=["cpu"], schedule=gs.schedule.Static([1]))
    (tmp_path / "flow").write_bytes(pickle.dumps(flow))
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).collect())"
    assert support.python(code, tmp_path / "flow") == "[6, 7]"


@pytest.mark.parametrize("length", [0, 1, 255, 257])
def test_cuda_c_gives_what_numpy_does(cupy, length):
    items = [(np.arange(length, dtype="f4") / (n + 1), np.full(length, n, "i4")) for n in range(5)]
    kernel = gs.Kernel.from_cuda(ADD, "add", cpu=np.add)
    for device in ("cuda", "cpu"):
        results = mapped(items, kernel, devices=[device]).collect()
        np.testing.assert_array_equal(results, [np.float32(a + b) for a, b in items], strict=True)


def test_a_template_in_a_namespace_with_another_out_dtype(cupy):
    kernel = gs.Kernel.from_cuda(TRIPLE, "mine::triple<long long>", "float64", lambda x: 3 * x)
    for device in ("cuda", "cpu"):
        results = mapped([1, 2], kernel, devices=[device]).collect()
        assert (results, type(results[0])) == ([3, 6], float)


def test_fractions_from_the_cpu_function_are_not_dropped():
    kernel = gs.Kernel.from_cuda(PLAIN, "plain", cpu=lambda x: x / 2)
    with pytest.raises(gs.FlowError, match="cast"):
        mapped([1], kernel, devices=["cpu"]).collect()


def test_copies_of_a_kernel_share_one_compilation(cupy):
    kernel = gs.Kernel.from_cuda(ADD, "add")
    batch = Batch.of(np.ones(2, "f4"), cupy.asarray(np.ones(2, "i4")))

    def compilations():
        processor = local_processor(pickle.loads(pickle.dumps(kernel)))
        assert processor.run(batch).results.tolist() == [2, 2]
        processor.close()
        return cuda_c._compile.cache_info().misses

    assert compilations() == compilations()


@pytest.mark.parametrize(
    ("source", "name", "item", "words"),
    [
        (ADD, "add", np.float32(1), "add has 4 parameters, but is called with 3"),
        (ADD, "add", (1.0, np.int32(1)), "1 of add is a pointer to float32, but gets .* float64"),
        (ADD, "add", (np.float32(1),) * 2, "2 of add is a pointer to integer32, but .* float32"),
        (TRIPLE, "mine::triple<long long>", 1, "set out_dtype"),
        (PLAIN, "plain", 1, "must be long long n, not integer32"),
        (ADD, "sum", 1, "no __global__ function named sum"),
        ("__global__ void f(", "f", 1, "does not compile"),
    ],
    ids=["count", "size", "kind", "out", "n", "name", "syntax"],
)
def test_a_wrong_signature_or_source_is_a_clear_error(cupy, source, name, item, words):
    with pytest.raises(gs.FlowError, match=words):
        mapped([item], gs.Kernel.from_cuda(source, name)).collect()


def test_void_takes_any_array_a_struct_one_of_its_size_and_a_value_none():
    halves = np.dtype("f2")
    assert Parameter(True, "?", 0).points_to(halves)
    assert Parameter(True, "?", 2).points_to(halves)
    assert not Parameter(True, "?", 16).points_to(halves)
    assert not Parameter(False, "f", 8).points_to(np.dtype("f8"))


def documented():
    page = (support.REPOSITORY / "docs/kernels.md").read_text()
    return re.search(r'"""(\s*extern "C" __global__.*?)"""', page, re.DOTALL)[1]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_documented_kernel_and_the_describer_compile_for_real_gpus(architecture):
    nvrtc = support.optional("cuda.bindings.nvrtc")
    source = cuda_c.described(documented(), "hypotenuse")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"-arch={architecture}".encode()])
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS


def test_the_documented_kernel_gives_what_numpy_does(cupy):
    sides = np.random.default_rng(0).random((2, 3, 300), "f4")
    kernel = gs.Kernel.from_cuda(documented(), "hypotenuse")
    results = mapped(zip(*sides, strict=True), kernel).collect()
    np.testing.assert_allclose(results, np.hypot(*sides), rtol=1e-6)
