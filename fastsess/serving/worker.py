"""The uvicorn server of one worker process."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

KEEP_ALIVE_SECONDS = 5
SHUTDOWN_TIMEOUT_SECONDS = 30
STOP_SIGNALS = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP})
DRAIN_SIGNAL = signal.SIGUSR1


class WorkerServer(uvicorn.Server):
    """Exits after the requests in flight on a stop signal, or if the supervisor has exited.

    On `DRAIN_SIGNAL` it stops accepting and answers with `Connection: close` until no connection is left. Closing idle
    keep-alive connections at once would fail the requests that clients are about to send on them.
    """

    def __init__(self, app: ASGIApp, received_signals: set[int], supervisor_pid: int) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        super().__init__(config)
        self._received_signals, self._supervisor_pid = received_signals, supervisor_pid
        self._drain_deadline: float | None = None

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the handlers inherited from the supervisor fill `received_signals`

    async def on_tick(self, counter: int) -> bool:
        if self._received_signals & STOP_SIGNALS or os.getppid() != self._supervisor_pid:
            return True
        if self._drain_deadline is not None:
            return not self.server_state.connections or time.monotonic() > self._drain_deadline
        should_exit = await super().on_tick(counter)
        if DRAIN_SIGNAL in self._received_signals:
            self._drain_deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
            self.server_state.default_headers = [*self.server_state.default_headers, (b"connection", b"close")]
            for listener in self.servers:
                listener.close()
        return should_exit
