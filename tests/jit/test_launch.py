import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from legato.errors import DeviceError
from legato.jit.build import Build
from legato.jit.launch import Kernel

pytestmark = pytest.mark.gpu

SHARED_BYTES = 200 * 1024
SOURCE = """
struct Line { int slope; long long offset; };

extern "C" __global__ void add_line(int* out, const int* null, int scale, Line line) {
  extern __shared__ volatile int shared[];
  int block = blockIdx.y * gridDim.x + blockIdx.x;
  shared[50000] = scale * (line.slope * block + line.offset);
  if (!null) out[block] += shared[50000];
}
"""


class Line(ctypes.Structure):
    _fields_ = (("slope", ctypes.c_int32), ("offset", ctypes.c_int64))


@pytest.fixture
def load(kernels):
    def load(name="add_line", nbytes=SHARED_BYTES):
        class LineBuild(Build):
            entry, shared_bytes = "decode/line.cu", nbytes

        return Kernel(LineBuild(folder=kernels({LineBuild.entry: SOURCE})), name, torch.device("cuda"))

    return load


@pytest.fixture
def kernel(load):
    return load()


@pytest.fixture
def out():
    return torch.zeros(4, dtype=torch.int32, device="cuda")


def add_line(kernel, out, grid=4, **options):
    kernel.launch(grid, 1, out, None, ctypes.c_int32(10), Line(2, 1), **options)


@pytest.mark.parametrize("cooperative", [False, True])
@pytest.mark.parametrize("grid", [4, (2, 2)])
def test_every_kind_of_argument_arrives(kernel, out, grid, cooperative):
    add_line(kernel, out, grid, cooperative=cooperative)
    assert out.tolist() == [10, 30, 50, 70]


def test_a_new_thread_loads_and_launches(load, out):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: add_line(load("add_line", SHARED_BYTES + 16), out)).result()
    assert out.tolist() == [10, 30, 50, 70]


def test_a_graph_captures_the_launch(kernel, out):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        add_line(kernel, out)
    graph.replay()
    graph.replay()
    assert out.tolist() == [20, 60, 100, 140]


def test_a_cooperative_grid_must_fit_the_card(kernel, out):
    with pytest.raises(DeviceError, match="10000 blocks of 1 threads to run at once"):
        add_line(kernel, out, 10_000, cooperative=True)


def test_failures_to_load_are_explained(load):
    with pytest.raises(DeviceError, match="CUDA_ERROR_NOT_FOUND"):
        load("absent")
    with pytest.raises(DeviceError, match="shared memory"):
        load("add_line", 1 << 20)
