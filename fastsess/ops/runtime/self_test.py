"""`fastsess info --check`: every kernel against its fallback, on each backend and dtype that a device supports."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastsess import ops
from fastsess.ops import linear
from fastsess.ops.adam import AdamTensors, step_adam
from fastsess.ops.attention_pool import attention_pool
from fastsess.ops.cross_entropy import IGNORE_INDEX
from fastsess.ops.feature_head import feature_head
from fastsess.ops.gather_dropout import gather_dropout
from fastsess.ops.position_pool import position_pool
from fastsess.ops.repeat_rows import compute_repeat_rows
from fastsess.ops.runtime import backends, dispatch, verification
from fastsess.ops.sampled_softmax import sampled_cross_entropy
from fastsess.ops.table_rows import RowLookup

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class CheckResult(NamedTuple):
    kernel: str
    backend: str
    dtype: str
    configuration_count: int
    failure: str  # of the first configuration that failed, or ""


def run_example_calls(device: torch.device, dtype: torch.dtype, row_count: int, width: int) -> None:
    """Call every op, forward and backward, with each optional argument. A new kernel needs a call here."""

    def make_input(*shape: int) -> Tensor:
        return torch.ones(shape, device=device, dtype=dtype, requires_grad=True)

    def run_backward(result: Tensor) -> None:
        result.sum().backward()

    offsets = torch.arange(row_count + 1, device=device)
    indices, x, items = offsets[:-1], make_input(row_count, width), make_input(8 * row_count, width)
    constants = torch.ones(8 * row_count, device=device)
    pairs = ops.Pairs(offsets, indices, make_input(row_count))
    attention = ops.TargetAttention(x, x, offsets, constants[:row_count])
    for with_offsets, with_attention in itertools.product((False, True), repeat=2):
        terms: dict = {"item_offset": constants, "pairs": pairs} if with_offsets else {}
        terms["attention"] = attention if with_attention else None
        run_backward(ops.linear_cross_entropy(x, items, indices, **terms))
        ops.topk(x, items, 20, **terms)
        ops.rank(x, items, indices, **terms)
    run_backward(ops.linear_cross_entropy(x, items, indices, reduction="none"))
    run_backward(ops.uniformity(x))

    flat_indices = torch.arange(row_count**2 // 2, device=device)
    graph = ops.SparseGraph.from_coo(
        flat_indices // row_count, flat_indices % row_count, flat_indices, (row_count, row_count)
    )
    run_backward(ops.propagate(graph, x, (0.0, 1.0)))
    run_backward(ops.propagate(graph, x, (1.0, 1.0, 1.0), indices))
    run_backward(ops.propagate(graph._replace(transposed=None), x, (0.0, 1.0)))

    run_backward(ops.diffusion_attention(*(make_input(row_count, 1, width) for _ in "qkv")))
    run_backward(ops.session_attention(make_input(row_count, 3, width), offsets[:: row_count // 8]))
    run_backward(ops.gru_gates(make_input(row_count, 3 * width), make_input(row_count, 3 * width), x))
    lstm_shapes = (row_count, 5, 60), (20, 60), (row_count,)
    from_input, recurrent, shift = (make_input(*shape) for shape in lstm_shapes)
    run_backward(ops.click_lstm(from_input, recurrent, shift, offsets[:: row_count // 8]))
    patch_shapes = (row_count, 32), (4, 16), (16, 16), (16, 16), (16, 16), (16, 16), (256, 32)
    run_backward(ops.patch_transformer(*(make_input(*shape) for shape in patch_shapes), stride=2, heads=2))
    if device.type == "cpu":
        run_backward(ops.alignment(x, x.detach().cumsum(1).requires_grad_()))
        run_backward(linear._linear(x, make_input(width, width), make_input(width)))
    run_step_calls(device, dtype, row_count, width)


def run_step_calls(device: torch.device, dtype: torch.dtype, row_count: int, width: int) -> None:
    """Call the kernels of the training step. Their checks run on the arguments themselves, whose values vary."""

    def make_input(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.arange(math.prod(shape), device=device).square().sin().view(shape).to(dtype).requires_grad_()

    def run_backward(result: Tensor) -> None:
        result.backward(make_input(*result.shape, dtype=result.dtype).detach() + 1)

    offsets = torch.arange(row_count + 1, device=device)
    indices, x, table = offsets[:-1], make_input(row_count, width, dtype=dtype), make_input(4624, width)
    for rows in (x, make_input(3000, width, dtype=dtype)):
        run_backward(linear.fused_linear(rows, make_input(200, width), make_input(200), dtype, dtype))
    run_backward(attention_pool(x, x, x, make_input(1, width), make_input(40, width), indices, indices, offsets))
    run_backward(position_pool(x, make_input(40, width), indices, indices, indices, offsets))
    run_backward(gather_dropout(x, indices // 2, (9 * x.detach()).short(), -3, 1.5))
    ages, sessions = indices.flip(0), torch.zeros_like(indices)  # one session of distinct items
    layout = {"click_node": indices, "node_count": torch.ones_like(indices)}
    for prefix in ("click", "node"):
        layout |= {f"{prefix}_offsets": offsets[::row_count], f"{prefix}_age": ages, f"{prefix}_session": sessions}
    compute_repeat_rows(x, layout)
    feature_rows = indices.unsqueeze(1) % 36 + 36 * offsets[:6]
    head_parameters = make_input(216, 32), make_input(1, 32), make_input(1)
    run_backward(feature_head(make_input(row_count, 32, dtype=dtype), *head_parameters, feature_rows))
    session_items, log_weights = ops.Pairs(offsets, indices, make_input(row_count)), make_input(len(table)).detach()
    targets = indices.flip(0).masked_fill(indices == row_count - 1, IGNORE_INDEX)
    run_backward(sampled_cross_entropy(x / width, table, targets, log_weights, session_items, None, row_count - 1))

    neighbours = (torch.arange(8 * len(table), device=device) % 50 - 1).view(-1, 8).int()
    lookup, learning_rate = (
        RowLookup.create(table, neighbours, indices, normalize=True),
        torch.tensor(0.1, device=device),
    )
    run_backward(lookup.vectors)
    squares = log_weights.square()
    with torch.no_grad():
        lookup.update_table(offsets[3].clone(), learning_rate, table, squares, torch.zeros_like(squares).long())
        groups = [[make_input(size).detach() + shift for size in (3000, 1, width)] for shift in range(4)]
        step_adam(AdamTensors._make([*groups, [squares.new_zeros(()) for _ in groups[0]]]), learning_rate, 0.0)


def check_kernels(device: torch.device, row_count: int = 128, width: int = 100) -> Iterator[CheckResult]:
    """Run the checks regardless of the cache, and replace the cached results. `row_count` is a multiple of 8."""
    for dtype in DTYPES:
        names = [
            name
            for name in backends.PREFERRED_BACKENDS.get(device.type, ())
            if not backends.get_unsupported_reason(name, device, dtype)
        ]
        if not names:
            continue
        with backends.backend("auto"), torch.enable_grad(), dispatch.record_calls() as calls:
            run_example_calls(device, dtype, row_count, width)
        configurations: dict[dispatch.Kernel, dict[verification.Configuration, tuple]] = {}
        for kernel, arguments in calls:
            configurations.setdefault(kernel, {})[verification.get_configuration(arguments)] = arguments
        for (kernel, examples), name in itertools.product(configurations.items(), names):
            if name == "cuda" and not kernel.has_cuda_kernel:
                continue
            backend = backends.resolve_backend(name, device, dtype, kernel.has_cuda_kernel)
            failures = [kernel.check(backend, arguments) for arguments in examples.values()]
            if checked := [failure for failure in failures if failure is not None]:
                first_failure = next(filter(None, checked), "")
                yield CheckResult(kernel.name, backend, str(dtype).removeprefix("torch."), len(checked), first_failure)
