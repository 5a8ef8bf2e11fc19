"""Generates answers, a token at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from qcompile.runtime.generation.caches import Text, require_room
from qcompile.runtime.generation.sampling import Sampler
from qcompile.runtime.generation.scheduler import Job, Scheduler
from qcompile.runtime.generation.settings import Settings

_MOST_TOGETHER = 32  # of a batch. More rows than this make a step no faster for each.


class Answer:
    def __init__(
        self,
        scheduler: Scheduler,
        prompt: list[int],
        settings: Settings,
        others: Sequence[Text] = (),
    ) -> None:
        self._sampler, self._settings = Sampler(settings, len(prompt)), settings
        self.tokens: list[int] = []
        self.job: Job = scheduler.start(prompt, others)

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
    scheduler: Scheduler, requests: Iterable[tuple[list[int], Settings]], max_length: int
) -> Iterator[tuple[int, list[int]]]:
    """Each answer as it ends, with the number of its request. One ends where its text is full."""
    pending, active = enumerate(requests), dict[Answer, int]()
    try:
        while True:
            while len(active) < _MOST_TOGETHER and (request := next(pending, None)):
                if request[1][1].max_new_tokens:
                    active[Answer(scheduler, *request[1])] = request[0]
                else:
                    yield request[0], []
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
