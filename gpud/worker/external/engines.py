"""The models that this worker serves through outside engines."""

import shutil
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpud.loop import backoff
from gpud.protocol.wire import FIRST_RESTART, LONGEST_RESTART, DeviceInfo, InstanceTarget, ModelTarget
from gpud.worker.external.files import EngineFiles
from gpud.worker.external.instance import EngineInstance
from gpud.worker.external.reaper import GRACE_SECONDS
from gpud.worker.model import WorkerContext


class Supervised(NamedTuple):
    model: ModelTarget
    instance: EngineInstance


class Engines:
    """Keeps an `EngineInstance` running for each outside engine's instance in the worker's target."""

    def __init__(self, context: WorkerContext, devices: Sequence[DeviceInfo]) -> None:
        self.all: list[Supervised] = []
        """Replaced, never changed."""
        self._context, self._copies = context, context.settings.folder / "engine-files"
        self._devices = {device.name: device for device in devices if not device.failure}
        self._files: dict[str, EngineFiles] = {}
        self._ending: list[Supervised] = []

    def follow(self, models: Sequence[ModelTarget]) -> None:
        """Start what is new, stop what is stale, and delete the copies of files that nothing needs any more."""
        self._files = {_key(model): self._keep_or_open(model) for model in models}
        before = {each.instance.target.id: each for each in self.all}
        self.all = [
            Supervised(model, self._keep_or_start(model, target, before.get(target.id)))
            for model in models
            for target in model.instances
            if {target.device, *target.others} <= self._devices.keys()
        ]
        kept = {each.instance for each in self.all}
        stale = [each for each in before.values() if each.instance not in kept]
        for each in stale:
            each.instance.stop()
        self._ending = [each for each in self._ending + stale if not each.instance.ended.is_set()]
        self._delete_unused_copies()

    def stop(self) -> None:
        instances = [each.instance for each in self.all + self._ending]
        deadline = time.monotonic() + GRACE_SECONDS + 2
        for instance in instances:
            instance.stop()
        for instance in instances:
            instance.ended.wait(max(deadline - time.monotonic(), 0))

    def files_of(self, model: int) -> EngineFiles | None:
        return next((self._files.get(_key(each.model)) for each in self.all if each.model.id == model), None)

    def _keep_or_open(self, model: ModelTarget) -> EngineFiles:
        context = self._context
        return self._files.get(_key(model)) or EngineFiles(
            model,
            context.link,
            context.fetcher,
            context.cache,
            self._copies / _key(model),
            context.settings.local_weights,
        )

    def _keep_or_start(self, model: ModelTarget, target: InstanceTarget, before: Supervised | None) -> EngineInstance:
        """A running engine keeps the parameters that it was started with. The controller replaces it for new ones."""
        previous = before.instance if before else None
        if previous and previous.target.attempt == target.attempt and not self._overdue(model, previous):
            previous.target = target
            return previous
        instance = EngineInstance(model, target, self._context, previous)
        instance.start(self._files[_key(model)], self._devices)
        return instance

    def _delete_unused_copies(self) -> None:
        needed = {*self._files, *(_key(each.model) for each in self._ending)}
        for folder in self._copies.glob("*"):
            if folder.name not in needed:
                shutil.rmtree(folder, ignore_errors=True)

    def _overdue(self, model: ModelTarget, instance: EngineInstance) -> bool:
        """The controller orders restarts, and counts them. Well past its backoff, it must be away."""
        settings = self._context.settings
        wait = backoff(instance.failures + 1, FIRST_RESTART, LONGEST_RESTART) + settings.grace_seconds
        wanted = (
            settings.may_outlive_controller
            and model.engine
            and model.engine.restart_on_error
            and not instance.target.retiring
        )
        return bool(wanted) and time.monotonic() - instance.failed_at > wait


def _key(model: ModelTarget) -> str:
    return f"{model.id}-{model.fingerprint}"
