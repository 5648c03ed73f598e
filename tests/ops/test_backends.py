"""Backend selection."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastsess
from fastsess import ops
from fastsess.errors import BackendError, InputError
from fastsess.ops import linear
from fastsess.ops.runtime import backends, dispatch, native
from tests.ops import inputs
from tests.ops.backends import in_float32, require_backend

needs_cpp = pytest.mark.skipif(not native.get_instruction_sets(), reason=native.NOT_BUILT)
# The kernels of the public ops and of the dense layer.
OP_MODULES = {linear, *(sys.modules[getattr(ops, op).__module__] for op in inputs.OPS)}
KERNELS = {value for module in OP_MODULES for value in vars(module).values() if isinstance(value, dispatch.Kernel)}


@pytest.fixture
def fallback_calls(monkeypatch):
    """The names of the fallbacks that have run."""
    names = []

    def wrap_fallback(name, fallback):
        return lambda *arguments: (names.append(name), fallback(*arguments))

    for kernel in KERNELS:
        monkeypatch.setattr(kernel, "fallback", wrap_fallback(kernel.name, kernel.fallback))
    return names


@in_float32
def test_fallbacks_run_only_on_torch_backend(backend, fallback_calls):
    for op in inputs.OPS:
        backend.compute_results(op, inputs.make_example(op))
    backend.compute_results("propagate", inputs.propagate(n_rows=4))
    if backend.name.startswith(("torch", "cpp")):  # a GPU's dense layer is cuBLAS
        linear._linear(inputs.make_floats(5, 3), inputs.make_floats(4, 3), inputs.make_floats(4)).sum().backward()
    assert set(fallback_calls) == ({kernel.name for kernel in KERNELS} if backend.name == "torch" else set())


@pytest.mark.sparse
@require_backend(lambda backend: backend.name != "torch")
def test_propagate_runs_no_fallback(backend, fallback_calls):
    backend.compute_results("propagate", inputs.propagate(n_rows=4))
    assert fallback_calls == []


@needs_cpp
@pytest.mark.parametrize(
    "request_", ["auto", "cpp", *(f"cpp:{instruction_set}" for instruction_set in native.get_instruction_sets())]
)
def test_instruction_set_is_forced_or_widest(request_, monkeypatch):
    loaded, load = [], native.load_module
    monkeypatch.setattr(
        native, "load_module", lambda instruction_set: loaded.append(instruction_set) or load(instruction_set)
    )
    with fastsess.backend(request_):
        ops.normalize(torch.ones(2, 3))
    assert loaded == [request_.partition(":")[2] or native.get_instruction_sets()[0]]


@needs_cpp
@pytest.mark.parametrize(
    ("forward", "backward", "expected"),
    [("torch", "cpp", ["normalize_forward", "normalize_backward"]), ("cpp", "torch", [])],
)
def test_backward_uses_forward_backend(forward, backward, expected, fallback_calls):
    with fastsess.backend(forward):
        total = ops.normalize(inputs.make_floats(2, 3)).sum()
    with fastsess.backend(backward):
        total.backward()
    assert fallback_calls == expected


def test_backend_context_nests_and_restores_on_error():
    with fastsess.backend("torch"):
        with pytest.raises(KeyError), fastsess.backend("cpp"):
            raise KeyError(backends.get_requested_backend())
        assert backends.get_requested_backend() == "torch"


def test_backend_context_is_thread_local():
    default = backends.get_requested_backend()
    with ThreadPoolExecutor(1) as executor, fastsess.backend("cuda"):
        assert executor.submit(backends.get_requested_backend).result() == default
        entered = fastsess.backend("triton")
        executor.submit(entered.__enter__).result()
        assert (backends.get_requested_backend(), executor.submit(backends.get_requested_backend).result()) == (
            "cuda",
            "triton",
        )
        executor.submit(entered.__exit__, None, None, None).result()


def test_environment_variable_sets_default_backend():
    program = "from fastsess.ops.runtime import backends; print(backends.get_requested_backend())"
    environment = os.environ | {"FASTSESS_BACKEND": "cpp:baseline"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "cpp:baseline\n"


@pytest.mark.parametrize("name", ["fast", "", "cpp:neon", "torch:avx2"])
def test_unknown_backend_error_lists_valid_names(name):
    with pytest.raises(InputError, match="choose from auto, torch, cpp"):
        fastsess.backend(name)


@pytest.mark.parametrize(
    ("name", "dtype", "reason"),
    [
        ("cpp", torch.float64, "supports float32 on the CPU|not built"),
        ("cpp", torch.bfloat16, "supports float32 on the CPU|not built"),
        ("triton", torch.float64, "not torch.float64|needs tensors on a CUDA device|not installed"),
        ("cuda", torch.float32, "only propagate"),
    ],
)
def test_unsupported_forced_backend_raises_with_reason(name, dtype, reason):
    with fastsess.backend(name), pytest.raises(BackendError, match=f"the {name} backend .*({reason})"):
        ops.normalize(torch.ones(2, 3, dtype=dtype))


def test_cuda_backend_rejects_cpu_tensors():
    with fastsess.backend("cuda"), pytest.raises(BackendError, match=r"needs tensors on a CUDA device|not built"):
        ops.propagate(**inputs.propagate())


def test_allow_backend_fallback_forces_only_implemented_ops():
    with fastsess.backend("cuda"), backends.allow_backend_fallback():
        assert ops.normalize(torch.tensor([[0.0, 2.0]])).tolist() == [[0, 1]]
        with pytest.raises(BackendError):
            ops.propagate(**inputs.propagate())


@pytest.fixture
def uncached_resolution(monkeypatch):
    monkeypatch.setattr(backends, "resolve_backend", backends.resolve_backend.__wrapped__)
    backends.warn_once.cache_clear()


@pytest.fixture
def supported_gpu(monkeypatch, uncached_resolution):
    """A machine on which both GPU backends are usable. Device 1 is a second, older GPU."""
    monkeypatch.setattr(backends, "_is_installed", lambda _module: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5) if device.index == 1 else (8, 0))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setenv("CC", sys.executable)


def assert_auto_falls_back(device, reason):
    with pytest.warns(UserWarning, match=f"plain PyTorch.*{reason}") as caught:
        assert {backends.resolve_backend("auto", device, dtype) for dtype in (torch.float32, torch.bfloat16)} == {
            "torch"
        }
    assert len(caught) == 1
    with pytest.raises(BackendError, match=reason):
        backends.resolve_backend("triton", device, torch.float32)


@pytest.mark.filterwarnings("error")
def test_auto_selects_gpu_kernels_where_supported(supported_gpu):
    assert backends.resolve_backend("auto", "cuda", torch.float32) == "triton"
    assert backends.resolve_backend("auto", "cuda", torch.float32, True) == "cuda"
    assert backends.resolve_backend("auto", "cuda", torch.float64) == "torch"


def test_auto_falls_back_before_sm_80(supported_gpu):
    assert_auto_falls_back("cuda:1", "compute capability 8.0 or later, and this GPU has 7.5")
    assert backends.resolve_backend("auto", "cuda:1", torch.float32, True) == "torch"


def test_auto_falls_back_under_rocm(supported_gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert_auto_falls_back("cuda", "ROCm")


@pytest.mark.parametrize("compiler", [None, "missing-cc"])
def test_auto_falls_back_without_a_c_compiler(supported_gpu, monkeypatch, tmp_path, compiler):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", compiler) if compiler else monkeypatch.delenv("CC")
    assert_auto_falls_back("cuda", f"needs a C compiler, and {compiler or 'gcc or clang'} was not found")
    assert backends.resolve_backend("auto", "cuda", torch.float32, True) == "cuda"


def test_missing_extension_warns_under_auto_and_raises_under_cpp(monkeypatch, fallback_calls, uncached_resolution):
    monkeypatch.setattr(native, "get_instruction_sets", tuple)
    with fastsess.backend("auto"), pytest.warns(UserWarning, match="not built"):
        ops.normalize(torch.ones(2, 3))
    assert fallback_calls == ["normalize_forward"]
    with fastsess.backend("cpp"), pytest.raises(BackendError, match="not built"):
        ops.normalize(torch.ones(2, 3))
