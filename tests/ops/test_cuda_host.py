"""The CUDA kernel's per-thread work, run on the host under the real Python launcher; and its build with nvcc."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fastsess import ops
from fastsess.ops import reference
from fastsess.ops.runtime import backends, cuda
from tests.ops import inputs, tolerance

SOURCES = Path(__file__).parents[2] / "csrc" / "cuda"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# Threads run last to first, since a GPU guarantees no order.
HOST_LAUNCHER = """
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include "propagate.h"
using namespace fastsess::cuda;

extern "C" int64_t chunk() { return kChunk; }
extern "C" void run(const Gather* g, Element element) {
  const auto launch = [g](auto step, int64_t threads) { while (threads--) step.run(*g, threads); };
  if (element == Element::float32) sparse_gather<float>(*g, launch);
  if (element == Element::bfloat16) sparse_gather<c10::BFloat16>(*g, launch);
  if (element == Element::float16) sparse_gather<c10::Half>(*g, launch);
}
"""


class Gather(ctypes.Structure):
    _fields_ = (("addresses", ctypes.c_uint64 * 9), ("sizes", ctypes.c_int64 * 4), ("factors", ctypes.c_float * 2))


@pytest.fixture(scope="module")
def host_extension(tmp_path_factory):
    compiler = shutil.which("c++") or pytest.skip("no C++ compiler")
    built = tmp_path_factory.mktemp("cuda_host") / "host.so"
    includes = [f"-I{SOURCES}", f"-isystem{Path(torch.__file__).parent / 'include'}"]
    # An access that is misaligned for its vector type would fault on a GPU, so it traps here too.
    checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    command = [compiler, "-std=c++20", "-O1", "-shared", "-fPIC", *checks, *includes, "-xc++", "-", "-o", built]
    subprocess.run(command, input=HOST_LAUNCHER, text=True, check=True)
    library = ctypes.CDLL(str(built))

    def sparse_gather(*arguments):
        library.run(ctypes.byref(Gather(arguments[:9], arguments[9:13], arguments[13:15])), arguments[15])

    return SimpleNamespace(CHUNK=library.chunk(), sparse_gather=sparse_gather)


@pytest.fixture
def on_host(host_extension, monkeypatch):
    """Forces the cuda backend, with the host build as its extension. New tensors start as NaN."""
    monkeypatch.setattr(backends, "get_unsupported_reason", lambda *_: None)
    monkeypatch.setattr(backends, "resolve_backend", backends.resolve_backend.__wrapped__)  # uncached
    monkeypatch.setattr(backends, "_resolve_auto", lambda *_: "torch")
    monkeypatch.setattr(cuda, "_load_extension", lambda: host_extension)
    monkeypatch.setattr(cuda, "_get_device_unsupported_reason", lambda _device: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _device: SimpleNamespace(cuda_stream=0))
    previous = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    with backends.backend("cuda"):
        yield host_extension
    torch.use_deterministic_algorithms(previous)


def assert_matches(arguments, dtype=torch.float32):
    tolerance.assert_equivalent(ops.propagate, reference.propagate, arguments, "cpu", dtype)


def make_inputs_with_row_lengths(lengths, width, rows=None):
    n_columns = max(lengths)
    columns = torch.cat([torch.randperm(n_columns)[:length] for length in lengths])
    row_indices = torch.repeat_interleave(torch.tensor(lengths))
    graph = ops.SparseGraph.from_coo(row_indices, columns, torch.randn(len(columns)), (len(lengths), n_columns))
    return {"graph": graph, "x": inputs.make_floats(n_columns, width), "weights": (0, 0.5), "rows": rows}


def make_chunk_boundary_inputs(chunk, width, rows):
    lengths = [0, chunk, 0, 0, chunk - 1, chunk + 1, 1, 11 * chunk, 2 * chunk - 2, 2 * chunk + 1, 0]
    return make_inputs_with_row_lengths(lengths, width, rows)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [0, 1, 7, 100])
@pytest.mark.parametrize("n_rows", [None, 0, 30])
def test_short_rows(on_host, dtype, width, n_rows):
    assert_matches(inputs.propagate(nodes=90, edges=300, width=width, n_rows=n_rows), dtype)


def test_no_entries(on_host):
    assert_matches(inputs.propagate(edges=0))


@pytest.mark.parametrize("width", [3, 8])
@pytest.mark.parametrize("rows", [None, torch.tensor([7, 1, 7, 0, 9])], ids=["all", "selected"])
def test_rows_at_chunk_boundaries(on_host, width, rows):
    assert_matches(make_chunk_boundary_inputs(on_host.CHUNK, width, rows))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_hub_row(on_host, dtype):
    assert_matches(make_inputs_with_row_lengths([2, 100_000, 0, 3], width=4), dtype)


def test_misaligned_input(on_host):
    arguments = inputs.propagate(width=8)
    x = arguments["x"].detach()
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    assert torch.equal(ops.propagate(**arguments | {"x": shifted}), ops.propagate(**arguments | {"x": x}))


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="no nvcc")
def test_nvcc_compiles_every_step_without_spills(tmp_path):
    targets = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in (80, 90)]
    command = ["nvcc", "-std=c++17", *targets, "-Werror=all-warnings", "--resource-usage", "-c", "propagate.cu"]
    result = subprocess.run([*command, "-o", tmp_path / "propagate.o"], cwd=SOURCES, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    steps = 1 + 2 * len(DTYPES) * 2  # marking, and two sums for each dtype and vector width
    assert re.findall(r"(\d+) bytes stack frame", result.stdout + result.stderr) == ["0"] * steps * len(targets)
