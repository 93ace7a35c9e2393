"""Find the fastest right configuration for one key."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Sequence
from operator import ge

from nltsp.errors import TuningError
from nltsp.outcome import Failure, Status
from tuner.triton.ranking import RankedConfig
from tuner.triton.reading.frontend import reason_of
from tuner.triton.space import knobs_of, shown
from tuner.triton.trials.posterior import Facts, Observation, Prediction, next_trial
from tuner.triton.trials.runner import CONFIG_ERRORS, TrialRunner
from tuner.triton.trials.tensors import TensorGuard
from tuner.triton.trials.vote import OutputVote

logger = logging.getLogger(__name__)

_WITNESSES = 2


class KeySearch:
    """The trials of one key.

    `pool` gives the configurations to choose from, given the fastest so far. `refusal` says why one
    cannot run, if that is known without a launch.
    """

    def __init__(
        self,
        runner: TrialRunner,
        guard: TensorGuard,
        pool: Callable[[RankedConfig | None], Sequence[RankedConfig]],
        refusal: Callable[[RankedConfig], Failure | None],
        key: Facts,
        past: Sequence[Observation],
        compares: bool,
    ) -> None:
        self._runner, self._guard, self._pool, self._refusal = runner, guard, pool, refusal
        self._key, self._past = key, past
        self._vote = OutputVote(guard) if compares and guard.can_compare else None
        # Where nothing can be timed, a configuration's time is the model's.
        self.times_us: dict[RankedConfig, float] = {}
        self.failures: dict[RankedConfig, Failure] = {}
        self._checked: set[RankedConfig] = set()
        self._error: Exception | None = None
        # Whether the call writes nothing, so that its trials say nothing of other calls.
        self.is_vacuous = False

    @property
    def has_compared(self) -> bool:
        return self._vote is not None

    def run(self, trials: int) -> RankedConfig:
        """Time the most promising, make sure of their output, and restore the tensors."""
        try:
            self._time_until(trials)
            if self._vote and self.times_us:
                self._settle(self._vote)
                self._time_until(trials)
            if self._vote and len(self._vote.camps) == 1:
                self._guard.restore()
                self._guard.poison()
                self.is_vacuous = self._guard.agree(
                    self._vote.camps[0].outputs, self._guard.outputs()
                )
        finally:
            self._guard.restore()
        if winner := self._fastest():
            self._error = None  # Its traceback would keep the caller's tensors alive.
            return winner
        reasons = [each.reason for each in self.failures.values()]
        raise self._error or TuningError(
            f"no configuration of {self._runner.call.kernel.name} can run"
            f"{': ' + reasons[0] if reasons else ''}. Add one with smaller blocks."
        )

    def _fastest(self) -> RankedConfig | None:
        return min(self.times_us, key=self.times_us.__getitem__, default=None)

    def _time_until(self, trials: int) -> None:
        """A configuration that fails or is wrong does not count as a trial."""
        while len(self.times_us) < trials:
            pool = self._pool(self._fastest())
            options = [e for e in pool if e not in self.times_us and e not in self.failures]
            if not options:
                return
            if self._check(ranked := self._next(options)):
                self._time(ranked)

    def _next(self, options: Sequence[RankedConfig]) -> RankedConfig:
        if not options[0].reading:
            return options[0]
        # What needs as much room as one that overflowed is tried only when nothing else is left.
        full = [
            _needs(e) for e, failure in self.failures.items() if failure.status is Status.ILLEGAL
        ]
        needs = {each: _needs(each) for each in options if full}
        options = [
            e for e in options if not any(all(map(ge, needs[e], f)) for f in full)
        ] or options
        timed = self.times_us if self._runner.do_bench else {}
        seen = [Observation(self._key, knobs_of(e.config), e.cost, us) for e, us in timed.items()]
        predictions = [Prediction(self._key, knobs_of(each.config), each.cost) for each in options]
        return options[next_trial(predictions, [*self._past, *seen])]

    def _time(self, ranked: RankedConfig) -> None:
        if not self._runner.do_bench:
            self.times_us[ranked] = math.exp(ranked.cost)
            return
        try:
            if math.isfinite(time_us := self._runner.time_us(ranked.config, self._guard)):
                self.times_us[ranked] = time_us
            else:
                self.failures[ranked] = Failure(Status.RUN_ERROR, "do_bench gave it no time")
        except CONFIG_ERRORS as error:
            self._fail(ranked, error)

    def _check(self, ranked: RankedConfig) -> bool:
        """Launch a configuration once, and say whether it is still in the running."""
        if ranked not in self._checked:
            self._checked.add(ranked)
            if failure := self._refusal(ranked):
                self.failures[ranked] = failure
            elif self._vote:
                try:
                    self._vote.add(ranked, self._runner.outputs(ranked.config, self._guard))
                except CONFIG_ERRORS as error:
                    self._fail(ranked, error)
        self._drop_the_wrong()
        return ranked not in self.failures

    def _fail(self, ranked: RankedConfig, error: Exception) -> None:
        self._error = self._error or error
        is_too_large = re.search("overflow, requires|out of resource: shared", str(error))
        status = Status.ILLEGAL if is_too_large else Status.BUILD_ERROR
        self.failures[ranked] = Failure(status, reason_of(error))

    def _drop_the_wrong(self) -> None:
        for ranked in self._checked - self.failures.keys():
            if self._vote and self._vote.is_wrong(ranked):
                self.failures[ranked] = Failure(Status.WRONG, "its output differs from the others'")
                self.times_us.pop(ranked, None)

    def _settle(self, vote: OutputVote) -> None:
        """Find which output is right. That is quick, unless two differ."""
        winner, witnesses = self._fastest(), 0
        assert winner
        while len(vote.camps) == 1 and witnesses < _WITNESSES:
            untried = [each for each in self._pool(None) if each not in self._checked]
            if not (witness := vote.witness(winner, untried)):
                break
            witnesses += self._check(witness)
        if len(vote.camps) == 1:
            return
        name, own = (
            self._runner.call.kernel.name,
            next(c for c in vote.camps if winner in c.members),
        )
        is_steady = self._guard.agree(own.outputs, self._runner.outputs(winner.config, self._guard))
        voters = vote.voters([each for each in self._pool(None) if each not in self.failures])
        vote.decide([each for each in voters if self._check(each)])
        assert vote.right
        if not is_steady and len(vote.right.members) == 1:
            logger.warning("%s gives another output at every launch, so none is compared.", name)
            self._vote = None
            return
        self._drop_the_wrong()
        wrong = [each for each, failure in self.failures.items() if failure.status is Status.WRONG]
        logger.warning(
            "%s gives another output with %s%s than with %s, and %s not chosen. If its output may "
            "depend on the configuration, pass compare=False.",
            name,
            shown(min(wrong, key=lambda each: each.order).config),
            f" and {len(wrong) - 1} more" * (len(wrong) > 1),
            shown(vote.right.members[0].config),
            "those are" if len(wrong) > 1 else "that is",
        )


def _needs(ranked: RankedConfig) -> list[int]:
    """The measures of the room that a configuration takes on the chip."""
    options = (
        {each.name: each.value for each in ranked.reading.tree.options} if ranked.reading else {}
    )
    staged = options.get("staged_bytes", 0)
    return [
        options.get("held_bytes", 0),
        staged,
        staged * options.get("stages", 1),
        options.get("multibuffer", 1),
    ]
