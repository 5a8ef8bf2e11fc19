"""Generates answers, a token at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from qcompile.runtime.generation.caches import Cache, Text, require_room
from qcompile.runtime.generation.sampling import Sampler
from qcompile.runtime.generation.scheduler import Job, Scheduler
from qcompile.runtime.generation.settings import Settings

_MOST_TOGETHER = 32  # of a batch. More rows than this make a step no faster for each.


class Request(NamedTuple):
    prompt: list[int]
    settings: Settings
    source: Any  # as `Cache.checked_source` gives it


class Answer:
    def __init__(
        self, scheduler: Scheduler, request: Request, encoded: Any, others: Sequence[Text] = ()
    ) -> None:
        prompt, self._settings, _ = request
        self._sampler = Sampler(self._settings, len(prompt))
        self.tokens: list[int] = []
        self.job: Job = scheduler.start(prompt, encoded, others)

    @property
    def is_over(self) -> bool:
        has_ended = bool(self.tokens) and self.tokens[-1] in self._settings.eos_token_id
        return has_ended or len(self.tokens) >= self._settings.max_new_tokens

    def choose(self) -> int:
        """Once its job has been served."""
        if isinstance(outcome := self.job.outcome, Exception):
            raise outcome
        assert outcome is not None
        self.tokens.append(self._sampler(outcome, self.job.text.tokens))
        return self.tokens[-1]

    def go_on(self, max_length: int) -> None:
        require_room(max_length, len(self.job.text.tokens), 1)
        self.job.text.tokens.append(self.tokens[-1])
        self.job.outcome = None


def in_batch(
    scheduler: Scheduler, cache: Cache, requests: Iterable[Request]
) -> Iterator[tuple[int, list[int]]]:
    """Each answer as it ends, with the number of its request. One ends where its text is full."""
    pending, active = deque(enumerate(requests)), dict[Answer, int]()
    max_length = cache.decoding.max_length
    try:
        while True:
            while len(active) < _MOST_TOGETHER and pending:
                number, request = pending[0]
                if not request.settings.max_new_tokens:
                    yield number, []
                elif cache.has_room_for(request.source) or not active:
                    active[Answer(scheduler, request, cache.encoded(request.source))] = number
                else:
                    break
                pending.popleft()
            if not active:
                return
            scheduler.serve([x.job for x in active])
            for answer in [x for x in active if x.job.outcome is not None]:
                answer.choose()
                if answer.is_over or len(answer.job.text.tokens) == max_length:
                    scheduler.finish(answer.job)
                    yield active.pop(answer), answer.tokens
                else:
                    answer.go_on(max_length)
    finally:
        for answer in active:
            scheduler.finish(answer.job)
