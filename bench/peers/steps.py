"""CPU time of a `paper` step of NARM and SASRec against RecBole's, on one thread. The two alternate step by step."""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch

import fastsess
from bench.baselines import measure_cpu_seconds
from bench.peers.environments import add_environments_option, build_adapter_call, get_versions
from bench.steps import Model, StepBenchmark, generate_dataset
from bench.tables import format_table
from fastsess.training.allocator import retain_freed_memory

RECBOLE_NAMES = {"narm": "NARM", "sasrec": "SASRec"}
WARM_UP_STEPS = 2


def translate_settings(name, settings):
    """RecBole's settings for a model with the sizes, dropout rates, batch size and loss of `settings`."""
    common = {"MAX_ITEM_LIST_LENGTH": settings.max_clicks, "train_batch_size": settings.batch_size, "loss_type": "CE"}
    if name == "narm":
        dropout_rates = [settings.dropout, settings.state_dropout]
        return common | {
            "embedding_size": settings.width,
            "hidden_size": settings.state_width,
            "dropout_probs": dropout_rates,
        }
    return common | {
        "hidden_size": settings.width,
        "inner_size": 4 * settings.width,
        "n_layers": settings.blocks,
        "n_heads": settings.heads,
        "hidden_dropout_prob": settings.hidden_dropout,
        "attn_dropout_prob": settings.attention_dropout,
    }


def compare_steps(name, sessions, options):
    """Return the batch size, and the median CPU seconds of a fastsess step and of a RecBole step."""
    settings = fastsess.Recommender(name, recipe="paper").settings
    benchmark = StepBenchmark(Model(name, name), "paper", sessions, None, batch_size=settings.batch_size, device="cpu")
    take_step, samples = benchmark.create_step(), []
    expected_sizes = {"item_count": len(sessions.item_ids), "example_count": sessions.n_examples}
    with tempfile.TemporaryDirectory() as directory, retain_freed_memory():
        sessions_path = Path(directory, "sessions.json")
        sessions_path.write_text(json.dumps(sessions.to_lists()))
        arguments = {
            "model": RECBOLE_NAMES[name],
            "settings": translate_settings(name, settings),
            "sessions_path": sessions_path,
        }
        command, keywords = build_adapter_call("recbole", "time_steps", arguments, options.environments, directory)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **keywords) as peer:
            for index in range(WARM_UP_STEPS + options.steps):
                if index:
                    print(file=peer.stdin, flush=True)
                if not (line := peer.stdout.readline()):
                    raise SystemExit(f"RecBole exited with status {peer.wait()}")
                report = json.loads(line)
                samples.append((measure_cpu_seconds(take_step), report.pop("seconds")))
                if report != expected_sizes:
                    raise SystemExit(f"RecBole's data has {report}; expected {expected_sizes}")
            peer.communicate()
    return settings.batch_size, *map(statistics.median, zip(*samples[WARM_UP_STEPS:], strict=True))


def main():
    parser = argparse.ArgumentParser("python -m bench.peers.steps", description=__doc__)
    parser.add_argument("models", nargs="*", choices=RECBOLE_NAMES, help="default: both")
    parser.add_argument("--data", help="a split directory (default: generated sessions of Diginetica's shape)")
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each library (default 5)")
    add_environments_option(parser)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, not {options.steps}")
    torch.set_num_threads(1)
    sessions = (fastsess.read_sessions(options.data) if options.data else generate_dataset()[0]).prepared()
    rows = []
    for name in options.models or RECBOLE_NAMES:
        batch_size, seconds, recbole_seconds = compare_steps(name, sessions, options)
        milliseconds = (f"{1e3 * value:,.0f}" for value in (seconds, recbole_seconds))
        rows.append([f"`{name}`", str(batch_size), *milliseconds, f"{recbole_seconds / seconds:.1f}×"])
    print(*(get_versions(library, options.environments) for library in ("fastsess", "recbole")), sep="; ")
    print(format_table(["model", "batch size", "fastsess, ms", "RecBole, ms", "speed-up"], rows, 1))


if __name__ == "__main__":
    main()
