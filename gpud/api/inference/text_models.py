"""The tokenizers of an entrance. Each is loaded for its model's first request, and kept until the model goes."""

import threading
from dataclasses import replace

from gpud.api.inference.pool import TEXT_SECONDS, Pool
from gpud.engine.generation import TextModel
from gpud.engine.text.tokenizer import Tokenizer
from gpud.errors import Unavailable
from gpud.loop import Loop
from gpud.protocol.directory import DirectoryEntry
from gpud.worker.worker import WorkerAgent

_Key = tuple[int, str | None]
"""A model's id, and its chat template."""


class TextModels:
    """Gives the `TextModel` of each builtin model in the directory, also while that waits for a new instance."""

    def __init__(self, pool: Pool, worker: WorkerAgent | None) -> None:
        self.loop = Loop("text-models", self._forget_removed, 2.0)
        self._pool, self._worker = pool, worker
        self._models: dict[_Key, TextModel] = {}
        self._fetching: dict[_Key, threading.Lock] = {}
        self._loading = threading.Lock()
        """Loading holds the interpreter, so heartbeats must get their turn between two loads."""

    def of(self, name: str, entry: DirectoryEntry) -> TextModel:
        key = entry.id, entry.chat_template
        model = self._models.get(key)
        if entry.outage and not entry.has_served:
            raise Unavailable(entry.outage)
        if model is None:
            fetching = self._fetching.setdefault(key, threading.Lock())
            if not fetching.acquire(timeout=TEXT_SECONDS):  # or each would wait for the failures of all before it
                raise Unavailable(f"the tokenizer of {name} is still being fetched")
            try:
                model = self._models.get(key) or self._of_own_instance(entry) or self._load(name, entry)
                self._models[key] = model
            finally:
                fetching.release()
        if entry.context and entry.context != model.context:
            self._models[key] = model = replace(model, context=entry.context)
        return model

    def _forget_removed(self) -> None:
        if self._fetching:
            wanted = {(entry.id, entry.chat_template) for entry in self._pool.directory.models.values()}
            for key in {*self._fetching.copy(), *self._models.copy()} - wanted:
                self._models.pop(key, None)
                self._fetching.pop(key, None)

    def _of_own_instance(self, entry: DirectoryEntry) -> TextModel | None:
        for model, instance in self._worker.decoders() if self._worker else ():
            engine = instance.engine
            if engine and model.id == entry.id and instance.chat_template == entry.chat_template:
                return TextModel(engine.text, engine.vocab, engine.context)
        return None

    def _load(self, name: str, entry: DirectoryEntry) -> TextModel:
        if not entry.context:
            raise Unavailable(entry.outage or f"{name} has no instance")
        text = self._pool.model_text(name)
        with self._loading:
            tokenizer = Tokenizer(text.files, text.eos_tokens, text.family, entry.chat_template)
        return TextModel(tokenizer, text.vocab, entry.context)
