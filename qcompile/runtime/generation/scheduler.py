"""Lets the answers that are being generated share steps, whichever threads wait for them.

There is no thread of its own: one of those that wait leads each step. A step changes nothing until
it is done, so if its leader is interrupted, another takes it again.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from qcompile.host.locks import PerProcess
from qcompile.runtime.generation.caches import Cache, FullError, Part, Text
from qcompile.runtime.memory import Array

_GRACE = 0.25  # of a step's time: how long the next waits for the threads that shared it
_LONGEST_GRACE, _RETRY, _PATIENCE = 0.01, 0.01, 1.0  # seconds


@dataclass(eq=False)
class Job:
    """A text that is being generated. Its owner adds a token whenever it has been served."""

    text: Text
    age: int = field(default_factory=count().__next__)
    outcome: Array | Exception | None = None  # the logits after the text's last token
    thread: int = 0
    last_seen: float = 0.0


class _Queue:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.running: dict[Job, None] = {}
        self.waiting: dict[Job, None] = {}
        self.leader: object = None
        self.served: list[Job] = []  # by the last step
        self.grace = 0.0


class Scheduler:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._queue = cache, PerProcess(_Queue)

    def start(self, tokens: list[int], source: Any, others: Sequence[Text] = ()) -> Job:
        """`source` is from `encoded`."""
        running = self._queue().running
        with self._cache.lock():
            job = Job(self._cache.started(tokens, [*others, *(x.text for x in list(running))]))
            job.text.source, running[job] = source, None
        return job

    def finish(self, job: Job) -> None:
        """The garbage collector may call it, in the middle of a step, so it takes no lock."""
        self._queue().running.pop(job, None)
        self._cache.retire(job.text)

    def serve(self, jobs: Sequence[Job]) -> None:
        """Returns once any of them has an outcome."""
        queue, ticket, thread = self._queue(), object(), threading.get_ident()
        try:
            with queue.changed:
                for job in jobs:
                    job.thread, queue.waiting[job] = thread, None
                if queue.leader is not None and all(self._is_back(x, thread) for x in queue.served):
                    queue.changed.notify_all()
            while True:
                with queue.changed:
                    if queue.leader is ticket:
                        queue.leader = None
                        queue.changed.notify_all()
                    while all(x.outcome is None for x in jobs) and queue.leader is not None:
                        queue.changed.wait()
                    if any(x.outcome is not None for x in jobs):
                        return
                    queue.leader = ticket
                    queue.changed.wait_for(
                        lambda: all(self._is_back(x, thread) for x in queue.served), queue.grace
                    )
                    chosen = [x for x in queue.waiting if x.outcome is None]
                self._lead(queue, sorted(chosen, key=lambda x: x.age))
        finally:
            with queue.changed:
                for job in jobs:
                    queue.waiting.pop(job, None)
                    job.last_seen = time.monotonic()
                if queue.leader is ticket:
                    queue.leader = None
                    queue.changed.notify_all()

    def _is_back(self, job: Job, thread: int) -> bool:
        """Or will not be, while this thread leads."""
        queue = self._queue()
        is_waiting = job in queue.waiting and job.outcome is None
        return is_waiting or job.thread == thread or job not in queue.running

    def _lead(self, queue: _Queue, jobs: list[Job]) -> None:
        start, cache = time.monotonic(), self._cache
        with cache.lock():
            ready = [x for x in jobs if x in queue.running and self._has_room(queue, x)]
            ready = [x for x in ready if x.text.memory]  # a later one may have taken its room
            room, parts = cache.most_rows, dict[Job, Part]()
            # A long prompt takes what the others leave, and so holds none of them up for long.
            for job in sorted(ready, key=lambda x: len(x.text.tokens) - x.text.cached > 1):
                text, length = job.text, len(job.text.tokens)
                if room > 0:
                    stop = int(min(length, text.cached + room))
                    parts[job], room = Part(text, stop, stop == length), room - (stop - text.cached)
            if parts:
                self._compute(parts)
        queue.served = [x for x in parts if x.outcome is not None]
        queue.grace = min((time.monotonic() - start) * _GRACE, _LONGEST_GRACE)
        if not parts and all(x.outcome is None for x in jobs):
            time.sleep(_RETRY)

    def _compute(self, parts: dict[Job, Part]) -> None:
        before = [x.text.cached for x in parts.values()]
        try:
            rows = iter(self._cache.compute(list(parts.values())))
        except Exception as error:
            for (job, part), cached in zip(parts.items(), before, strict=True):
                self._cache.rewind(job.text, cached)
                if len(parts) == 1:
                    job.outcome = error
                else:  # to find whose error it is
                    self._compute({job: part})
            return
        for job, part in parts.items():
            job.outcome = next(rows) if part.rows else None

    def _has_room(self, queue: _Queue, job: Job) -> bool:
        """Another text may lose its keys and values for it, and compute them again later."""
        text = job.text
        if text.cached == len(text.tokens):  # its leader was interrupted before it got its logits
            self._cache.forget(text, text.cached - 1)
        while True:
            try:
                self._cache.reserve(text)
                return True
            except FullError as error:
                holders = [x for x in list(queue.running) if x is not job and x.text.memory]
                if not holders:
                    job.outcome = error
                    return False
                if not (yielding := [x for x in holders if self._yields(queue, x, job)]):
                    return False
                self._cache.forget(max(yielding, key=lambda x: x.age).text, 0)
            except Exception as error:
                job.outcome = error
                return False

    def _yields(self, queue: _Queue, holder: Job, job: Job) -> bool:
        """The oldest comes first, unless its iterator is paused and may stay so."""
        is_stale = holder.thread == job.thread or time.monotonic() - holder.last_seen > _PATIENCE
        return holder.age > job.age or (holder not in queue.waiting and is_stale)
