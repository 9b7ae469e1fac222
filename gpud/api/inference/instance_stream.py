"""A job at one of this worker's instances, whether its entrance is this daemon or another."""

import contextlib
from collections import Counter

from gpud.api.http.turns import InterpreterTurns, NoTurnYet
from gpud.api.inference.balancer import Offer
from gpud.engine.token_stream import WAIT_SECONDS, TokenBatch, TokenJob, TokenStream
from gpud.errors import NoLiveCopy, Unavailable
from gpud.worker.instance import BuiltinInstance
from gpud.worker.trials import TRIAL_TOKENS
from gpud.worker.worker import WorkerAgent


class InstanceLost(Unavailable):
    """It failed, died or fell silent while it had the job, which may be the reason."""

    code = "instance_lost"


class InstanceStream:
    """A `TokenSource`. Making one only takes a place at the instance: the first `receive` starts the work."""

    def __init__(
        self, instance: BuiltinInstance, job: TokenJob, caller: str, turns: InterpreterTurns, late: bool = False
    ) -> None:
        self._instance, self._job, self._caller, self._turns = instance, job, caller, turns
        self._held = contextlib.ExitStack()
        self._engine = self._held.enter_context(instance.serve(late))
        self._stream: TokenStream | None = None
        self._awaits_trial, self._is_cleared = job.is_suspect, False
        self._tokens_on_trial: Counter[int] = Counter()
        if job.is_suspect:
            self._held.callback(instance.trials.end, self)

    def receive(self) -> TokenBatch:
        """The entrance hears that a trial begins before the job runs, and that it is over before the next begins."""
        trials = self._instance.trials
        if self._awaits_trial:
            size = sum(map(len, (*self._job.prompts, *self._job.written.values())))
            self._awaits_trial = not trials.begin(self, size, WAIT_SECONDS)
            batch = TokenBatch()
        else:
            if self._is_cleared and trials.current is self:
                trials.end(self)
            batch = self._next_tokens()
        if trials.current is self:
            self._tokens_on_trial.update(event.choice for event in batch.events)
            # While it is alone here, there is nobody else to blame, however far it has come.
            has_passed = max(self._tokens_on_trial.values(), default=0) >= TRIAL_TOKENS
            self._is_cleared = has_passed and self._instance.requests.count > 1
            batch.is_on_trial = not self._is_cleared
        batch.is_leaving = self._instance.requests.leaving or self._instance.target.retiring
        return batch

    def _next_tokens(self) -> TokenBatch:
        try:
            return (self._stream or self._start()).receive()
        except NoTurnYet:
            return TokenBatch()
        except NoLiveCopy:
            raise
        except Unavailable as error:
            if self._stream and self._instance.report().state == "error":
                raise InstanceLost(str(error)) from None
            raise

    def _start(self) -> TokenStream:
        """A caller's turn may be long in coming. Its entrance must hear from here meanwhile, or it sees a freeze."""
        with self._turns.take(self._caller, WAIT_SECONDS):
            self._stream = TokenStream(self._engine, self._job, self._caller)
        self._held.callback(self._stream.close)
        return self._stream

    def end(self, choice: int) -> None:
        if self._stream:
            self._stream.end(choice)

    def close(self) -> None:
        self._held.close()


class OwnInstances:
    """This worker's builtin instances, as an entrance asks for them."""

    def __init__(self, worker: WorkerAgent, turns: InterpreterTurns) -> None:
        self._worker, self._turns = worker, turns

    def offer(self, model: int, name: str, caller: str, prompt: bytes, cache_salt: str) -> Offer:
        instance = self._find(model, name)
        engine = instance.engine
        return Offer(instance.requests.count, engine.cached_tokens(prompt, caller, cache_salt) if engine else 0)

    def open(self, model: int, name: str, caller: str, job: TokenJob, even_if_leaving: bool = False) -> InstanceStream:
        """A daemon that is stopping still owes an answer to the requests that it has taken itself."""
        instance = self._find(model, name, even_if_leaving)
        if job.must_fit and any(length > instance.target.context for length in job.max_lengths):
            raise Unavailable(f"the context of {instance.target.name} is too short for the rest of the answer")
        return InstanceStream(instance, job, caller, self._turns)

    def _find(self, number: int, name: str, even_if_leaving: bool = False) -> BuiltinInstance:
        """The entrance's directory may be old, so another instance of the model stands in for the one that it names."""
        self._worker.check_joined()
        own = [instance for model, instance in self._worker.decoders() if model.id == number]
        serving = [each for each in own if each.serving and (even_if_leaving or not each.requests.leaving)]
        if serving:
            return min(serving, key=lambda instance: (instance.target.name != name, instance.requests.count))
        cause = next(filter(None, (instance.report().message for instance in own)), "it is stopping")
        raise Unavailable(f"{name or 'the model'} does not run on worker {self._worker.introduction.name}: {cause}")
