"""Prints the CPU time of each baseline's `paper` step and of its padded reference, at the published batch size."""

import argparse
import time

import fastsess
from bench import padded_baselines
from bench.steps import Model, StepBenchmark, generate_dataset
from fastsess.training.allocator import retain_freed_memory


def measure_cpu_seconds(take_step):
    start = time.process_time()
    take_step()
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser("python -m bench.baselines", description=__doc__)
    parser.add_argument("models", nargs="*", choices=padded_baselines.NAMES, help="default: all")
    parser.add_argument("--data", help="a split directory (default: generated sessions of Diginetica's shape)")
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each implementation (default 5)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, not {options.steps}")
    sessions = fastsess.read_sessions(options.data) if options.data else generate_dataset()[0]
    print("| model | batch size | packed, ms | padded, ms | speed-up |\n|---|--:|--:|--:|--:|")
    for name in options.models or padded_baselines.NAMES:
        size = fastsess.Recommender(name, recipe="paper").settings.batch_size
        benchmark = StepBenchmark(Model(name, name), "paper", sessions, None, batch_size=size, device="cpu")
        benchmark.check_losses_match()
        steps = benchmark.create_step(), benchmark.create_padded_step()
        with retain_freed_memory():
            _warm_up, *rounds = [[measure_cpu_seconds(step) for step in steps] for _ in range(options.steps + 1)]
        packed, padded = (1e3 * sum(seconds) / options.steps for seconds in zip(*rounds, strict=True))
        print(f"| `{name}` | {size} | {packed:,.0f} | {padded:,.0f} | {padded / packed:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
