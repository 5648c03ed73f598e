"""Every Triton kernel compiles for A100 and H100, fits their shared memory, and up to width 128 spills in no loop.

The ops are called as a user calls them, in a process where a launch compiles its kernel for a named GPU and runs
nothing. So the settings checked are the launchers' own. The test takes each kernel once per GPU; for every dtype,
precision and width, which takes many minutes, run

    python -m tests.ops.test_triton_compile --full
"""

import argparse
import importlib
import importlib.util
import itertools
import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import fastsess.kernels
import pytest
import torch

from fastsess import ops
from fastsess.ops.runtime import backends, self_test

# The shared memory limit of one block, by compute capability.
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}
SPILL_FREE_WIDTH = 128
MAX_STACK_BYTES = 32  # values that are saved before a loop and read after it


class Case(NamedTuple):
    width: int = 100
    dtype: str = "float32"
    precision: str = "highest"
    rows: int = 100

    def floats(self, *shape):
        return torch.zeros(shape, dtype=getattr(torch, self.dtype), requires_grad=True)

    def offsets(self):
        return torch.arange(self.rows + 1)


def backward(out):
    out.backward(torch.ones_like(out))


def make_score_terms(case, names):
    keys = case.floats(case.rows, case.width)
    terms = {
        "item_offset": torch.zeros(20 * case.rows),
        "pairs": ops.Pairs(case.offsets(), torch.arange(case.rows), case.floats(case.rows)),
        "attention": ops.TargetAttention(keys, keys, case.offsets(), torch.ones(case.rows)),
    }
    x, items = case.floats(case.rows, case.width), case.floats(20 * case.rows, case.width)
    return x, items, {name: terms[name] for name in names}


def cross_entropy(case, names=("item_offset", "pairs")):
    x, items, terms = make_score_terms(case, names)
    backward(ops.linear_cross_entropy(x, items, torch.arange(case.rows), **terms))


def ranking(case, names=("item_offset", "pairs")):
    x, items, terms = make_score_terms(case, names)
    ops.topk(x, items, 1 if case.rows == 1 else 20, **terms)
    ops.rank(x, items, torch.arange(case.rows), **terms)


def target_attention(case):
    cross_entropy(case, ("item_offset", "pairs", "attention"))


def other_scores(case):
    for names in [(), ("attention",)]:
        cross_entropy(case, names)
    for names in [(), ("item_offset", "pairs", "attention")]:
        ranking(case, names)


def frozen_items(case):
    x, items, terms = make_score_terms(case, ("pairs",))
    backward(ops.linear_cross_entropy(x, items.detach(), torch.arange(case.rows), **terms))


def normalize(case):
    backward(ops.normalize(case.floats(case.rows, case.width)))


def uniformity(case):
    backward(ops.uniformity(case.floats(case.rows + 1, case.width)))


def propagate(case):
    hub = torch.arange(300)
    graph = ops.SparseGraph.from_coo(hub * 0, hub, torch.ones(300), (300, 300))
    backward(ops.propagate(graph, case.floats(300, case.width), [1, 1, 1], torch.arange(case.rows)))


def diffusion_attention(case):
    backward(ops.diffusion_attention(*(case.floats(case.rows, 1, case.width) for _ in "qkv")))


def patch_transformer(case):
    width = 16 if case.width == Case().width else case.width
    shapes = [(case.rows, 32), (4, width), (16, width), *[(width, width)] * 3, (16 * width, 32)]
    backward(ops.patch_transformer(*(case.floats(*shape) for shape in shapes), stride=2, heads=2 - width % 2))


def session_attention(case):
    backward(ops.session_attention(case.floats(case.rows, 3, case.width), case.offsets()))


def gru_gates(case):
    backward(ops.gru_gates(*(case.floats(case.rows, parts * case.width) for parts in (3, 3, 1))))


def click_lstm(case):
    factors = 5 if case.width < 32 else 1
    inputs = case.floats(case.rows, factors, 3 * case.width), case.floats(case.width, 3 * case.width)
    backward(ops.click_lstm(*inputs, case.floats(case.rows), case.offsets()))


def fixed_shape_step(case):
    self_test.run_step_calls(torch.device("cpu"), getattr(torch, case.dtype), max(8, case.rows), case.width)


CALLS = [
    *(cross_entropy, frozen_items, normalize, ranking, target_attention, uniformity, propagate, diffusion_attention),
    *(patch_transformer, session_attention, gru_gates, click_lstm, fixed_shape_step),
]
FULL_CASES = [
    *(Case(width) for width in (100, 127, 128, 20, 256)),
    Case(rows=1),  # Triton turns an argument of 1 into a constant
    Case(precision="high"),
    *(Case(width, dtype) for width in (100, 128) for dtype in ("bfloat16", "float16")),
]


def count_spills_in_loops(assembly):
    """Accesses to local memory between a backward branch and its target. One before or after a loop costs nothing."""
    instructions = [(int(address, 16), text) for address, text in re.findall(r"/\*(\w{4,6})\*/ +(.*?);", assembly)]
    branches = [(re.search(r"BRA.*0x(\w+)", text), address) for address, text in instructions]
    loops = [range(int(target[1], 16), address) for target, address in branches if target]
    spills = [address for address, text in instructions if re.search(r"\b(LDL|STL)\b", text)]
    return sum(any(address in loop for loop in loops) for address in spills)


def get_register_usage(compiled):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name], text=True)
        use = {name.lower(): int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK")}
        command = [knobs.nvidia.cuobjdump.path, "--dump-sass", cubin.name]
        assembly = subprocess.check_output(command, text=True) if use["stack"] else ""
    return use | {"spills_in_loops": count_spills_in_loops(assembly)}


def compile_launches(capability, calls, cases):
    """Yields the resource usage of each distinct launch of `calls`."""
    import triton
    from triton.backends.compiler import GPUTarget

    # Triton keeps its compiled kernels per device, so each GPU is given a device number of its own.
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run, launched, seen = triton.JITFunction.run, [], set()

    def compile_only(kernel, *arguments, warmup, **options):
        launched.append((kernel.fn, run(kernel, *arguments, warmup=True, **options)))

    for case, call in itertools.product(cases, calls):
        torch.set_float32_matmul_precision(case.precision)
        with (
            mock.patch.object(triton.JITFunction, "run", compile_only),
            mock.patch.object(backends, "resolve_backend", return_value="triton"),
        ):
            call(case)
        for function, compiled in launched:
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                resources = {"shared": compiled.metadata.shared, **get_register_usage(compiled)}
                yield {
                    "kernel": get_qualified_name(function),
                    "call": call.__name__,
                    "sm": capability,
                    **case._asdict(),
                    **resources,
                }
        launched.clear()


def get_qualified_name(function):
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def is_within_limits(launch):
    spills = launch["spills_in_loops"] > 0 or launch["stack"] > MAX_STACK_BYTES
    return launch["shared"] <= SHARED_BYTES[launch["sm"]] and not (spills and launch["width"] <= SPILL_FREE_WIDTH)


def list_kernel_names():
    """The Triton functions that no other calls, which leaves those that are launched."""
    modules = [
        importlib.import_module(module.name)
        for module in pkgutil.iter_modules([str(Path(fastsess.kernels.__file__).parent)], "fastsess.kernels.")
    ]
    values = [value for module in modules for value in vars(module).values() if not isinstance(value, type)]
    functions = {value.fn for value in values if hasattr(value, "warmup")}
    called = {function.__globals__.get(name) for function in functions for name in function.__code__.co_names}
    return {get_qualified_name(function) for function in functions - {getattr(value, "fn", None) for value in called}}


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
@pytest.mark.parametrize("capability", SHARED_BYTES, ids="sm_{}".format)
def test_every_kernel_compiles_and_fits(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.test_triton_compile", "--sm", str(capability)]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    launches = [json.loads(line) for line in result.stdout.splitlines()]
    assert [launch for launch in launches if not is_within_limits(launch)] == []
    assert result.returncode == 0, result.stderr
    assert {launch["kernel"] for launch in launches} == list_kernel_names()


def test_spills_are_counted_inside_loops_only():
    instructions = ["STL [R1], R0", "LDL R2, [R1+0x4]", "@P0 BRA 0x10", "LDL.LU R0, [R1]", "BRA 0x40"]
    assembly = "\n".join(f"/*{16 * index:04x}*/ {text} ;" for index, text in enumerate(instructions))
    assert count_spills_in_loops(assembly) == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--full", action="store_true", help="every dtype, precision, width and mix of score terms")
    parser.add_argument("--sm", type=int, nargs="+", choices=SHARED_BYTES, default=list(SHARED_BYTES))
    options = parser.parse_args()
    calls, cases = ([*CALLS, other_scores], FULL_CASES) if options.full else (CALLS, [Case()])
    failure_count = 0
    for capability in options.sm:
        for launch in compile_launches(capability, calls, cases):
            print(json.dumps(launch), flush=True)
            failure_count += not is_within_limits(launch)
    sys.exit(f"{failure_count} launches spill or overflow shared memory" if failure_count else 0)


if __name__ == "__main__":
    main()
