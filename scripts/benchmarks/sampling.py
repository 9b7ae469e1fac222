"""What the host spends on a token after the decoder: sampling, text, and the server-sent event.

Sampling is timed beside its plain definition in NumPy, on logits shaped like a trained model's.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

from gpud.api.inference.openai.dialects import ChatDialect
from gpud.engine.generation import Generation, TextModel
from gpud.engine.sampling.sampler import SampledToken, Sampler, Sampling
from gpud.engine.sequence import TokenEvent
from gpud.engine.text.tokenizer import Tokenizer
from gpud.engine.token_stream import TokenBatch
from tests.support.daemons import CHECKPOINTS

CASES = {
    "greedy": Sampling(temperature=0),
    "temperature": Sampling(temperature=0.7),
    "top-p 0.9": Sampling(top_p=0.9),
    "top-k 20, top-p 0.95": Sampling(temperature=0.6, top_k=20, top_p=0.95),
    "top-p, penalties": Sampling(top_p=0.9, repetition_penalty=1.05, presence_penalty=1.0),
    "top-p, 5 logprobs": Sampling(top_p=0.9, logprobs=5),
}
PROMPT_TOKENS = 4096
TEMPLATE = "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
SENTENCE = "The naïve answer is 42, and here is why it holds.\n"


def plain(logits: np.ndarray, sampling: Sampling, prompt: np.ndarray, rng: np.random.Generator) -> int:
    if sampling.logprobs is not None:
        np.argpartition(logits - np.log(np.exp(logits - logits.max()).sum()), -sampling.logprobs)
    if sampling.repetition_penalty != 1:
        logits = logits.copy()
        logits[prompt] *= np.where(logits[prompt] > 0, 1 / sampling.repetition_penalty, sampling.repetition_penalty)
    if not sampling.temperature:
        return int(logits.argmax())
    tokens = np.argpartition(logits, -sampling.top_k)[-sampling.top_k :] if sampling.top_k else np.arange(len(logits))
    if sampling.top_p < 1:
        tokens = tokens[np.argsort(-logits[tokens])]
    running = np.exp((logits[tokens] - logits.max()) / sampling.temperature).cumsum()
    last = min(running.searchsorted(sampling.top_p * running[-1]), len(running) - 1)
    return int(tokens[running.searchsorted(rng.random() * running[last])])


def microseconds(action, repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:]) * 1e6


def time_sampling(vocab: int, rows: int, repeats: int) -> None:
    rng = np.random.default_rng(0)
    # Zipf's law with an exponent of 1.3 leaves a few hundred tokens in a nucleus of 0.9.
    logits = np.stack([20 - 1.3 * np.log1p(rng.permutation(vocab)) for _ in range(rows)]).astype(np.float32)
    prompt = rng.integers(vocab, size=PROMPT_TOKENS)
    for name, sampling in CASES.items():
        pairs = [(Sampler(sampling, prompt.tolist()), row) for row in logits]
        ours = microseconds(lambda pairs=pairs: [sampler.pick(row) for sampler, row in pairs], repeats)
        peer = microseconds(lambda s=sampling: [plain(row, s, prompt, rng) for row in logits], max(repeats // 10, 2))
        print(f"| {name} | {rows} | {ours:.0f} | {peer:.0f} | {peer / ours:.1f} |")


class Recital:
    """Stands in for an instance, with every token ready at once."""

    def __init__(self, tokens: list[int]) -> None:
        self._steps = [TokenEvent(0, SampledToken(token, -1.0, [(token, -1.0)] * 5), None) for token in tokens]
        self._steps[-1] = self._steps[-1]._replace(finish="length")

    def receive(self) -> TokenBatch:
        return TokenBatch(self._steps)

    def end(self, choice: int) -> None:
        pass


def time_text(tokenizer: Path, repeats: int) -> None:
    text = Tokenizer({"tokenizer.json": tokenizer.read_text(), "chat_template.jinja": TEMPLATE}, ())
    tokens = text.encode(f"<think>{SENTENCE * 20}</think>{SENTENCE * 20}")
    model, recital = TextModel(text, vocab=2**20, context=2**20), Recital(tokens)
    messages = [{"role": "user", "content": SENTENCE}] * 20
    dialect = ChatDialect()
    cases = {
        "plain": {},
        "tools, 4 stop strings": {"tools": [{"function": {"name": "f"}}], "stop": ["\n\n\n", "Q:", "###", "END"]},
        "5 logprobs": {"logprobs": True, "top_logprobs": 5},
    }
    for name, fields in cases.items():
        parsed = dialect.parse({"model": "model", "messages": messages, "stream": True} | fields, Sampling())
        conversation = parsed.generation.prompts

        def stream(parsed=parsed):
            generation = Generation(model, parsed.generation)
            return list(dialect.render_stream(parsed.style, generation, generation.deltas(recital)))

        prompt = microseconds(lambda conversation=conversation: text.chat().prompt(conversation), repeats)
        print(f"| {name} | {prompt:.0f} | {microseconds(stream, max(repeats // 10, 2)) / len(tokens):.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, default=201_088, help="by default gpt-oss's; Qwen3 has 151936")
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--tokenizer", type=Path, default=CHECKPOINTS / "mixtral" / "tokenizer.json")
    options = parser.parse_args()
    print("| Sampling | Rows | gpud, µs a step | NumPy, µs a step | Ratio |\n|---|---|---|---|---|")
    for rows in (1, 32):
        time_sampling(options.vocab, rows, options.repeats)
    print("\n| Streamed chat | Template, µs for 20 messages | Text and event, µs a token |\n|---|---|---|")
    time_text(options.tokenizer, options.repeats)


if __name__ == "__main__":
    main()
