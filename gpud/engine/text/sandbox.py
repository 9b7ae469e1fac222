"""The process in which a chat template runs. It imports nothing of gpud; `template.py` starts it and speaks to it.

Jinja's sandbox keeps a template away from Python's objects, but not from time or memory, and one call of a string
method can take any amount of either. So the operating system sets those limits.

Each line on standard input is JSON, and gets a line back: {"result"}, or {"error", "cause"}. The first holds the
template's source, and its result is the names that it reads. Each later one holds variables, and gives a prompt.
"""

import functools
import json
import re
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.sandbox import SandboxedEnvironment


class Refusal(Exception):
    pass


class Renderer:
    """Compiles the first line that it is given, and renders each later one."""

    def __init__(self, most_characters: int) -> None:
        self._most_characters = most_characters
        self._template: jinja2.Template | None = None

    def answer(self, line: bytes) -> bytes:
        try:
            given = msgspec.json.decode(line)
            result = self._render(self._template, given) if self._template else self._compile(given)
            return msgspec.json.encode({"result": result})
        except Refusal as refusal:
            cause, error = "refusal", f"refuses these messages: {refusal}"
        except MemoryError:
            cause, error = "limit", "ran out of memory on these messages"
        except Exception as failure:  # a template can fail in any way that Python can
            cause, error = "crash", f"failed on these messages: {failure}"
        return msgspec.json.encode({"error": error[:1000].encode(errors="replace").decode(), "cause": cause})

    def _compile(self, source: str) -> list[str]:
        # Kimi's templates append to lists. That is harmless, since each prompt gets variables of its own.
        environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        # The `generation` tag marks the assistant's part for training, and adds nothing.
        source = re.sub(r"({%[-+]?\s*)generation(\s*[-+]?%})", r"\1if true\2", source)
        tree = environment.parse(re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endif", source))
        names = {node.name for node in tree.find_all(jinja2.nodes.Name) if node.ctx == "load"}
        self._template = environment.from_string(tree)
        return list(names)

    def _render(self, template: jinja2.Template, variables: dict[str, Any]) -> str:
        parts, length = [], 0
        for part in template.generate(variables):
            parts.append(part)
            length += len(part)
            if length > self._most_characters:
                raise ValueError(f"it wrote more than {self._most_characters} characters")
        return "".join(parts)


def _refuse(message: str) -> NoReturn:
    raise Refusal(message)


def main(seconds: float, memory_bytes: int, most_characters: int) -> None:
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    memory_bytes = memory_bytes if ceiling == resource.RLIM_INFINITY else min(memory_bytes, ceiling)
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    # With no handler, these signals end the process even inside a call into C, and without a word.
    for number in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    renderer = Renderer(most_characters)
    for line in sys.stdin.buffer:  # which ends with the daemon, however that ends
        signal.setitimer(signal.ITIMER_PROF, seconds)
        sys.stdout.buffer.write(renderer.answer(line) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
