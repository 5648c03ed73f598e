"""`auto` checks a GPU kernel against its fallback before it relies on it. Triton's interpreter emulates a GPU."""

import importlib
import json

import pytest
import torch
from typer.testing import CliRunner

import fastsess
from fastsess import ops
from fastsess.cli import app
from fastsess.errors import BackendError
from fastsess.ops import reference
from fastsess.ops.runtime import backends, dispatch, native, sampling, self_test, verification, verification_cache
from tests.ops import inputs, tolerance
from tests.ops.test_backends import KERNELS

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
needs_cpp = pytest.mark.skipif(not native.get_instruction_sets(), reason=native.NOT_BUILT)


def clear_process_state():
    verification._failures.clear()
    backends.warn_once.cache_clear()
    backends.resolve_backend.cache_clear()


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTSESS_CACHE_DIR", str(tmp_path))
    clear_process_state()
    with fastsess.backend("auto"):
        yield verification_cache.get_cache_directory()
    clear_process_state()


@pytest.fixture
def auto_selects_triton(monkeypatch):
    if reason := backends.get_unsupported_reason("triton", DEVICE, torch.float32):
        pytest.skip(reason)
    monkeypatch.setitem(backends.PREFERRED_BACKENDS, DEVICE.type, ("triton",))


class PatchedKernel:
    """Counts the launches of a Triton kernel, and passes the arguments of each to `corrupt` afterwards."""

    def __init__(self, monkeypatch, stem, name):
        module = importlib.import_module(f"fastsess.kernels.{stem}")
        self.launch, self.launch_count, self.corrupt = getattr(module, name), 0, lambda *_arguments: None
        monkeypatch.setattr(module, name, self)

    def __call__(self, *arguments):
        self.launch_count += 1
        self.launch(*arguments)
        self.corrupt(*arguments)


@pytest.fixture
def kernel(monkeypatch, auto_selects_triton):
    return PatchedKernel(monkeypatch, "normalize", "normalize_forward")


def scale_last_row(_x, _scale, out, _norm):
    out[-1] *= 1.01


def raise_compilation_error(*_arguments):
    raise RuntimeError("ptxas failed")


def assert_normalize_is_correct(rows=9, width=20, dtype=torch.float32):
    x = torch.randn(rows, width).to(DEVICE, dtype)
    tolerance.assert_within_tolerance(ops.normalize(x), reference.normalize(x), reference.normalize(x.double()), dtype)


def test_correct_kernel_is_checked_once_per_configuration(kernel):
    for rows in (9, 9, 13):
        assert_normalize_is_correct(rows)
    assert kernel.launch_count == 1 + 3
    for changes in ({"width": 21}, {"dtype": torch.float16}, {"rows": 40}):
        kernel.launch_count = 0
        assert_normalize_is_correct(**changes)
        assert kernel.launch_count == 2


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (scale_last_row, "argument 2 differs"),
        (lambda _x, _scale, _out, norm: norm[:1].fill_(torch.nan), "argument 3 differs"),
        (lambda x, *_rest: x.zero_(), "argument 0 differs"),
        (raise_compilation_error, "RuntimeError: ptxas failed"),
    ],
    ids=["wrong_row", "nan", "overwritten_input", "compilation_error"],
)
def test_failing_kernel_is_replaced_with_one_warning(kernel, corrupt, message):
    kernel.corrupt = corrupt
    with pytest.warns(UserWarning, match=f"triton kernel normalize_forward failed its check.*{message}") as caught:
        for width in (20, 20, 21):
            assert_normalize_is_correct(width=width)
    assert len(caught) == 1
    assert kernel.launch_count == 2
    assert verification.get_failed_kernels() == {"normalize_forward"}


def test_check_does_not_depend_on_the_values_of_the_first_call(kernel):
    kernel.corrupt = scale_last_row
    with pytest.warns(UserWarning, match="failed its check"):
        ops.normalize(torch.zeros(9, 20, device=DEVICE))


def test_wrong_indices_are_detected(monkeypatch, auto_selects_triton):
    PatchedKernel(monkeypatch, "topk", "topk_forward").corrupt = lambda *arguments: arguments[-1][-1, -1].add_(1)
    arguments = tolerance.move_inputs(inputs.make_exact_scores(9, 70, 4) | {"k": 5}, DEVICE, torch.float32)
    with pytest.warns(UserWarning, match="topk_forward failed its check.* 1 of 45 elements"):
        tolerance.assert_identical(ops.topk(**arguments), reference.topk(**arguments))


def test_wrong_backward_kernel_is_replaced(monkeypatch, auto_selects_triton):
    PatchedKernel(monkeypatch, "gru_gates", "gru_backward").corrupt = lambda *arguments: arguments[-1].neg_()
    with pytest.warns(UserWarning, match="gru_backward failed its check"):
        tolerance.assert_equivalent(ops.gru_gates, reference.gru_gates, inputs.gru_gates(), DEVICE, torch.float32)


def test_kernel_without_a_sample_function_is_checked_on_copies(monkeypatch, kernel):
    monkeypatch.setattr(importlib.import_module("fastsess.ops.normalize").normalize_forward, "sample", None)
    assert_normalize_is_correct()
    kernel.corrupt = scale_last_row
    with pytest.warns(UserWarning, match="failed its check"):
        assert_normalize_is_correct(width=21)


def test_forced_backend_is_not_checked(kernel):
    with fastsess.backend("triton"):
        assert_normalize_is_correct()
        with backends.allow_backend_fallback():
            assert_normalize_is_correct()
    assert kernel.launch_count == 2


def test_passed_check_is_read_from_disk(kernel):
    assert_normalize_is_correct()
    clear_process_state()
    assert_normalize_is_correct()
    assert kernel.launch_count == 1 + 2


@pytest.mark.parametrize(("corrupt", "check_count"), [(scale_last_row, 1), (raise_compilation_error, 2)])
def test_mismatch_is_stored_and_exception_is_not(kernel, corrupt, check_count):
    kernel.corrupt = corrupt
    for _ in range(2):
        clear_process_state()
        with pytest.warns(UserWarning, match="failed its check"):
            assert_normalize_is_correct()
    assert kernel.launch_count == check_count


@pytest.mark.parametrize("change", ["torch", "triton", "source", "precision", "truncated_entry"])
def test_stored_result_is_not_reused_after_a_change(kernel, monkeypatch, cache_directory, change):
    assert_normalize_is_correct()
    if change == "source":
        monkeypatch.setattr(verification_cache, "compute_source_digest", lambda _module: "edited")
    elif change == "precision":
        monkeypatch.setattr(verification, "_uses_tf32", lambda: True)
    elif change == "truncated_entry":
        next(cache_directory.iterdir()).write_text('"')
    else:
        monkeypatch.setattr(importlib.import_module(change), "__version__", "99.0")
    clear_process_state()
    assert_normalize_is_correct()
    assert kernel.launch_count == 2 + 2


def test_source_digest_covers_every_file_in_the_kernels_directory(tmp_path):
    module = type(json)("kernels")
    module.__file__ = str(tmp_path / "normalize.py")
    digests = set()
    for text in ("BLOCK = 16", "BLOCK = 32"):
        (tmp_path / "tiles.py").write_text(text)
        digests.add(verification_cache.compute_source_digest.__wrapped__(module))
    assert len(digests) == 2


def test_unwritable_cache_is_not_an_error(kernel, cache_directory):
    cache_directory.write_text("a file where the directory belongs")
    assert_normalize_is_correct()
    assert_normalize_is_correct()
    assert kernel.launch_count == 1 + 2


def test_check_does_not_run_during_graph_capture(kernel, monkeypatch):
    assert_normalize_is_correct()
    monkeypatch.setattr(verification, "_is_capturing", lambda _device: True)
    assert_normalize_is_correct()
    with pytest.raises(BackendError, match="run the same call once before capturing"):
        assert_normalize_is_correct(width=21)
    assert kernel.launch_count == 1 + 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("op", inputs.OPS)
def test_every_op_passes_and_leaves_the_random_state_unchanged(auto_selects_triton, op, dtype):
    arguments = tolerance.move_inputs(inputs.make_example(op), DEVICE, dtype)
    state = torch.get_rng_state()
    tolerance.compute_value_and_gradients(getattr(ops, op), arguments)
    assert set(verification._failures.values()) == {""}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("row_count", [0, 1, 17, sampling.MAX_ROWS, sampling.MAX_ROWS + 1, 43_097, 1 << 20])
def test_limit_rows_preserves_triton_specialization(row_count):
    limited = sampling.limit_rows(row_count)
    assert limited <= sampling.MAX_ROWS
    assert (limited % 16, min(limited, 1024)) == (row_count % 16, min(row_count, 1024))


@needs_cpp
def test_samples_of_large_calls_are_small_and_keep_the_configuration(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_ROWS", 144)
    with dispatch.record_calls() as calls:
        self_test.run_example_calls(torch.device("cpu"), torch.float32, row_count=168, width=12)
        ops.topk(torch.ones(3, 4), torch.ones(200, 4), 190)
    for kernel, arguments in calls:
        if kernel in KERNELS and kernel.stem != "linear":  # linear is never checked on first use, and keeps every row
            sample = kernel.sample(sampling.Sampler(), *arguments)
            assert len(sample[0]) <= 144
            assert verification.get_configuration(sample) == verification.get_configuration(arguments)
            assert kernel.check(backends.resolve_backend("cpp", "cpu", torch.float32), arguments) == ""


@needs_cpp
def test_info_check_covers_every_cpp_kernel(monkeypatch):
    monkeypatch.setattr("fastsess.utils.devices.choose_device", lambda _name: torch.device("cpu"))
    result = CliRunner().invoke(app, ["info", "--check", "--json"])
    assert result.exit_code == 0, result.output
    failures = {check["kernel"]: check["failure"] for check in json.loads(result.stdout)["checks"]}
    exported = {name for name in dir(native.load_module("baseline")) if not name.startswith("_")}
    assert failures == dict.fromkeys(exported - {"get_instruction_sets", "set_thread_pool"}, "")


def test_info_check_reports_a_failure_and_replaces_the_stored_result(kernel, monkeypatch):
    monkeypatch.setattr(self_test, "DTYPES", (torch.float32,))
    monkeypatch.setattr(self_test, "run_example_calls", lambda *_arguments: assert_normalize_is_correct())
    assert_normalize_is_correct()
    kernel.corrupt = scale_last_row
    result = CliRunner().invoke(app, ["info", "--check"])
    assert result.exit_code == 1
    assert result.stdout.splitlines()[-1].split() == ["normalize_forward", "triton", "float32", "1", "FAILED"]
    clear_process_state()
    with pytest.warns(UserWarning, match="failed its check"):
        assert_normalize_is_correct()
