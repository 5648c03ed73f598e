"""The parent process: it loads each model once, and forks workers that share the model's memory.

A reload forks new workers on the same listening socket and drains the previous ones, so the weights stay shared.
"""

import contextlib
import gc
import logging
import os
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from fastsess.errors import InputError
from fastsess.inference.fitted_model import FittedModel
from fastsess.recommender import load
from fastsess.serialization import storage
from fastsess.serving.app import create_app
from fastsess.serving.config import ServerConfig
from fastsess.serving.metrics import Metrics
from fastsess.serving.worker import DRAIN_SIGNAL, SHUTDOWN_TIMEOUT_SECONDS, STOP_SIGNALS, WorkerServer

POLL_SECONDS = 0.2
MAX_GENERATIONS = 3  # with live workers; a further reload waits, which bounds memory
BACKLOG = 2048
MIN_VECTOR_ELEMENTS_PER_THREAD = 2**23  # with fewer, spinning OpenMP threads only take CPU time from the event loop
logger = logging.getLogger("fastsess.serving")


@dataclass(frozen=True)
class _Worker:
    generation: int
    metrics_slot: int


class Supervisor:
    """Serves the model in `directory` until a stop signal. `filter_attributes` is read again with each model."""

    def __init__(self, directory: Path, config: ServerConfig, filter_attributes: str | None = None) -> None:
        self._directory, self._config, self._filter_attributes = directory.expanduser(), config, filter_attributes
        self._slots = range(1, 1 + MAX_GENERATIONS * config.worker_count)  # slot 0 is the supervisor's
        self._metrics = Metrics(self._slots.stop)
        self._workers: dict[int, _Worker] = {}
        self._received_signals: set[int] = set()
        self._file_version, self._generation = self._get_file_version(), 1
        self._model = self._load_model()

    def run(self) -> None:
        for signal_number in (*STOP_SIGNALS, DRAIN_SIGNAL):
            if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:  # as under nohup
                signal.signal(signal_number, lambda number, _frame: self._received_signals.add(number))
        try:
            with self._create_listener() as listener:
                host, port = listener.getsockname()[:2]
                url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
                logger.info("serving %s at %s", self._directory, url)
                while not self._received_signals & STOP_SIGNALS:
                    self._reap_workers()
                    self._reload_if_changed()
                    self._update_workers(listener)
                    time.sleep(POLL_SECONDS)
        finally:
            self._stop_workers()

    def _create_listener(self) -> socket.socket:
        address, port = self._config.address, self._config.port
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        try:
            return socket.create_server((str(address), port), family=family, backlog=BACKLOG)
        except OSError as error:
            raise InputError(f"cannot listen on {address} port {port}: {os.strerror(error.errno or 0)}") from None

    def _get_file_version(self) -> tuple[int, ...] | None:
        """Saving a model ends with a rename of its metadata file."""
        with contextlib.suppress(OSError):
            status = (self._directory / storage.METADATA_FILENAME).stat()
            return status.st_ino, status.st_mtime_ns, status.st_size
        return None

    def _load_model(self) -> FittedModel:
        """Also score a session, which rejects NaN weights and builds the cached tables before the fork."""
        recommender = load(self._directory, device="cpu")  # a CUDA context does not survive a fork
        if self._filter_attributes is not None:
            recommender.set_filter_attributes(self._filter_attributes)
        model = recommender.fitted_model
        items = model.catalogue.ids[-2:].tolist()
        recommender.recommend([items, []], exclude_seen=True)
        recommender.similar(items)
        if model.attributes is not None or model.filter_attributes is not None:
            with contextlib.suppress(InputError):  # reported to the requests that use attributes
                recommender.recommend([items], max_per={model.attribute_index.fields[0]: 1})
        self._metrics.add("model_loads")
        return model

    def _reload_if_changed(self) -> None:
        version = self._get_file_version()
        generations = {worker.generation for worker in self._workers.values()} | {self._generation}
        if version in (None, self._file_version) or len(generations) >= MAX_GENERATIONS:
            return
        self._file_version = version
        try:
            self._model = self._load_model()
        except Exception as error:
            self._metrics.add("model_load_failures")
            logger.error("cannot load the new model; generation %d keeps serving: %r", self._generation, str(error))
        else:
            self._generation += 1
            logger.info("loaded generation %d, with %d items", self._generation, len(self._model.catalogue))
        gc.collect()

    def _update_workers(self, listener: socket.socket) -> None:
        """Start the missing workers of the current generation, and drain those of earlier ones."""
        current_count = sum(worker.generation == self._generation for worker in self._workers.values())
        used_slots = {worker.metrics_slot for worker in self._workers.values()}
        free_slots = [slot for slot in self._slots if slot not in used_slots]
        for slot in free_slots[: self._config.worker_count - current_count]:
            supervisor_pid = os.getpid()
            if (pid := os.fork()) == 0:
                self._run_worker(listener, slot, supervisor_pid)
            self._workers[pid] = _Worker(self._generation, slot)
        for pid, worker in self._workers.items():
            if worker.generation < self._generation:
                os.kill(pid, DRAIN_SIGNAL)

    def _run_worker(self, listener: socket.socket, metrics_slot: int, supervisor_pid: int) -> None:
        """Never returns."""
        exit_status = 1
        try:
            gc.freeze()  # a collection would write to the inherited objects, and so copy their pages
            self._received_signals.discard(DRAIN_SIGNAL)
            self._metrics.slot = metrics_slot
            max_thread_count = self._model.vectors.candidates.numel() // MIN_VECTOR_ELEMENTS_PER_THREAD
            torch.set_num_threads(max(1, min(torch.get_num_threads() // self._config.worker_count, max_thread_count)))
            app = create_app(self._model, self._config, self._metrics, self._generation)
            WorkerServer(app, self._received_signals, supervisor_pid).run([listener])
            exit_status = 0
        except BaseException:
            logger.exception("worker %d failed", os.getpid())
        finally:
            os._exit(exit_status)

    def _reap_workers(self) -> None:
        for pid, worker in list(self._workers.items()):
            exited_pid, status = os.waitpid(pid, os.WNOHANG)
            if exited_pid:
                del self._workers[pid]
                if worker.generation == self._generation and not self._received_signals & STOP_SIGNALS:
                    self._metrics.add("worker_restarts")
                    logger.error("worker %d exited with status %d", pid, os.waitstatus_to_exitcode(status))

    def _stop_workers(self) -> None:
        self._received_signals.add(signal.SIGTERM)
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS + 5
        while self._workers:
            for pid in self._workers:
                os.kill(pid, signal.SIGTERM if time.monotonic() < deadline else signal.SIGKILL)
            time.sleep(POLL_SECONDS / 4)
            self._reap_workers()
