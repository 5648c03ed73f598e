"""Scores the requests that are waiting as one batch. There is no timer: an idle server starts at once."""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from fastsess.errors import FastsessError
from fastsess.inference.fitted_model import FittedModel
from fastsess.inference.recommendations import Recommendations
from fastsess.inference.requests import RankingRequest, run_requests
from fastsess.serving.metrics import Metrics
from fastsess.serving.schemas import RankingBody

MAX_BATCH_ROWS = 32  # unless one request has more


class QueueFullError(FastsessError):
    """A request would exceed `max_queue_length`."""


class RequestBatcher:
    """Batches run in one thread, so the event loop keeps answering health checks and rejecting excess requests."""

    def __init__(self, model: FittedModel, max_queue_length: int, metrics: Metrics) -> None:
        self._model, self._max_queue_length, self._metrics = model, max_queue_length, metrics
        self._queue: deque[tuple[RankingBody, asyncio.Future[Recommendations]]] = deque()
        self._queue_length = 0  # sessions
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="scoring")
        self._task: asyncio.Task[None] | None = None

    def submit(self, body: RankingBody) -> asyncio.Future[Recommendations]:
        """Raise `QueueFullError` if the queue has no capacity for `body`. An empty queue accepts any request."""
        if self._queue and self._queue_length + _count_rows(body) > self._max_queue_length:
            raise QueueFullError(f"the queue has reached the limit max_queue_length={self._max_queue_length}")
        loop = asyncio.get_running_loop()
        self._queue.append((body, future := loop.create_future()))
        self._queue_length += _count_rows(body)
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._drain_queue())
        return future

    async def _drain_queue(self) -> None:
        while self._queue:
            bodies, futures = zip(*self._pop_batch(), strict=True)
            outcomes = await asyncio.wrap_future(self._executor.submit(score_bodies, self._model, bodies))
            self._metrics.add("batches")
            for future, outcome in zip(futures, outcomes, strict=True):
                if future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)

    def _pop_batch(self) -> list[tuple[RankingBody, asyncio.Future[Recommendations]]]:
        batch = [self._queue.popleft()]
        row_count = _count_rows(batch[0][0])
        while self._queue and row_count + _count_rows(self._queue[0][0]) <= MAX_BATCH_ROWS:
            batch.append(self._queue.popleft())
            row_count += _count_rows(batch[-1][0])
        self._queue_length -= row_count
        return batch


def score_bodies(model: FittedModel, bodies: Sequence[RankingBody]) -> list[Recommendations | Exception]:
    """Return each body's result or exception. An exception affects no other body."""
    outcomes: dict[int, Recommendations | Exception] = {}
    groups: dict[bool, dict[int, RankingRequest]] = {}
    for index, body in enumerate(bodies):
        try:
            request = body.build_request(model)
        except Exception as error:
            outcomes[index] = error
        else:
            groups.setdefault(request.by_similarity, {})[index] = request
    for group in groups.values():
        outcomes.update(zip(group, _run_isolated(model, list(group.values())), strict=True))
    return [outcomes[index] for index in range(len(bodies))]


def _run_isolated(model: FittedModel, requests: list[RankingRequest]) -> Sequence[Recommendations | Exception]:
    """Run `requests` together, and one at a time if that raises."""
    try:
        return run_requests(model, requests)
    except Exception as error:
        return [error] if len(requests) == 1 else [_run_isolated(model, [request])[0] for request in requests]


def _count_rows(body: RankingBody) -> int:
    return max(1, body.row_count)  # a request without sessions also occupies the queue
