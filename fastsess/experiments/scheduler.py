"""Executes the runs that the cache lacks, in this process or in several."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import wait

import torch

from fastsess.errors import DivergenceError, FastsessError
from fastsess.experiments.runs import Experiment, RunResult, RunSpec
from fastsess.experiments.worker import Worker
from fastsess.training.progress import TrainingProgress
from fastsess.utils.arguments import validate_integer
from fastsess.utils.devices import choose_device

JOBS_PER_GPU = 2  # one run's host work, such as counting and calibration, overlaps the other's steps
MAX_CPU_JOBS = 8  # each holds its own copy of torch and of the data
MIN_PARALLEL_EXAMPLES = 20_000  # with fewer, starting a process takes about as long as a run

Outcomes = Iterator[tuple[str, RunResult | Exception]]


def list_devices(device: str | torch.device | None) -> list[torch.device]:
    """None and "cuda" mean every visible GPU, or for None the CPU if there is no GPU."""
    first = choose_device(device)
    if first.type == "cuda" and (device is None or first.index is None):
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [first]


def choose_job_count(devices: Sequence[torch.device], example_count: int, thread_count: int) -> int:
    if example_count < MIN_PARALLEL_EXAMPLES:
        return 1
    if devices[0].type == "cuda":
        return max(len(devices), min(JOBS_PER_GPU * len(devices), thread_count))
    return min(thread_count, MAX_CPU_JOBS)


def execute_runs(
    experiment: Experiment, specs: Sequence[RunSpec], devices: Sequence[torch.device], jobs: int | None, progress: bool
) -> list[RunResult]:
    """Return one result per spec. If a run fails, the others still finish and are cached before its error is raised."""
    if jobs is None:
        jobs = choose_job_count(devices, experiment.train.n_examples, torch.get_num_threads())
    jobs, log_message = validate_integer("jobs", jobs, 1), TrainingProgress(progress).log_message
    keys = [experiment.compute_key(spec) for spec in specs]
    spec_by_key = dict(zip(keys, specs, strict=True))
    outcomes = {key: outcome for key, spec in spec_by_key.items() if (outcome := _read_outcome(experiment, spec))}
    pending = {key: spec for key, spec in spec_by_key.items() if key not in outcomes}
    # A custom backbone may be defined in a script or a notebook, which a worker cannot import.
    remote = {key: spec for key, spec in pending.items() if isinstance(spec.model, str)}
    if (process_count := min(jobs, len(remote))) < 2:
        remote, process_count = {}, 1
    local = {key: spec for key, spec in pending.items() if key not in remote}
    log_message(f"runs: {len(outcomes)} cached, {len(pending)} to train, {process_count} at a time")
    for source in (
        _execute_in_workers(experiment, remote, devices, process_count),
        _execute_in_this_process(experiment, local, devices[0], progress),
    ):
        for key, outcome in source:
            outcomes[key] = outcome
            status = f"failed: {outcome}" if isinstance(outcome, Exception) else f"{outcome.training_seconds:.1f} s"
            log_message(f"run {len(outcomes)} of {len(spec_by_key)}, {_describe_run(spec_by_key[key])}: {status}")
    results = []
    for key in keys:
        if isinstance(outcome := outcomes[key], Exception):
            error_type = DivergenceError if isinstance(outcome, DivergenceError) else FastsessError
            raise outcome if key in local else error_type(f"{_describe_run(spec_by_key[key])}: {outcome}")
        results.append(outcome)
    return results


def _describe_run(spec: RunSpec) -> str:
    return f"{spec.label}, seed {spec.seed}"


def _read_outcome(experiment: Experiment, spec: RunSpec) -> RunResult | Exception | None:
    try:
        return experiment.read_result(spec)
    except DivergenceError as error:
        return error


def _execute_in_this_process(
    experiment: Experiment, specs: Mapping[str, RunSpec], device: torch.device, progress: bool
) -> Outcomes:
    for key, spec in specs.items():
        try:
            yield key, experiment.execute(spec, device, progress)
        except Exception as error:  # raised again once the other runs have finished
            yield key, error


def _execute_in_workers(
    experiment: Experiment, specs: Mapping[str, RunSpec], devices: Sequence[torch.device], process_count: int
) -> Outcomes:
    if not specs:
        return
    queue, thread_count = deque(specs), max(1, torch.get_num_threads() // process_count)
    workers: list[Worker] = []
    running: dict[Worker, str] = {}
    try:
        workers.extend(Worker(devices[index % len(devices)], thread_count) for index in range(process_count))
        while queue or running:
            for worker in workers:
                if queue and worker not in running:
                    running[worker] = queue.popleft()
                    worker.submit(experiment, specs[running[worker]], process_count)
            ready = wait([worker.connection for worker in running])
            for worker in [worker for worker in running if worker.connection in ready]:
                outcome = worker.receive()
                if isinstance(outcome, Exception) and queue:  # it has exited, or its CUDA context may be unusable
                    worker.stop()
                    workers[workers.index(worker)] = Worker(worker.device, thread_count)
                yield running.pop(worker), outcome
    finally:
        for worker in workers:
            worker.stop()
