"""A small model that is made to recite an answer, with reasoning and tool calls."""

import json

from tests.support.checkpoints import altered
from tests.support.daemons import CHECKPOINTS

# Kimi-K2's way. Each is one token, and special if it starts with <.
WORDS = [
    "Hm.",
    "</think>",
    "Wait.",
    "<|noise|>",
    "<|tool_call_begin|>",
    "functions.get:0",
    "<|tool_call_argument_begin|>",
    '{"city": "Köln"}',
    "<|tool_call_end|>",
    " <|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>",
]
FIRST, END = 160, 258
TEMPLATE = """{# <|im_middle|> #}{{ tools | tojson }}
{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{{ m.tool_call_id }}
{%- for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.values() | join }}){% endfor %};
{%- endfor %}<think>"""


def steering(words=WORDS):
    """Fields under which these come out in turn: a token's bias puts it first until it has been used."""
    tokens = [*(FIRST + WORDS.index(word) for word in words), END]
    biases = {str(token): 100 - 8 * n for n, token in enumerate(tokens)}
    return {"temperature": 0, "logit_bias": biases, "repetition_penalty": 100}


def recital(words):
    """As options of the openai client's chat."""
    fields = steering(words)
    extra = {"repetition_penalty": fields.pop("repetition_penalty"), "return_token_ids": True}
    return fields | {"extra_body": extra}


def write_reciter(folder):
    tokenizer = json.loads((CHECKPOINTS / "mixtral" / "tokenizer.json").read_text())
    vocabulary, like = tokenizer["model"]["vocab"], tokenizer["added_tokens"][0]
    for token, word in enumerate(WORDS, FIRST):
        del vocabulary[next(key for key, value in vocabulary.items() if value == token)]
        spelling = word.replace(" ", "Ġ").replace("ö", "Ã¶")
        vocabulary[spelling] = token
        tokenizer["added_tokens"] += [like | {"id": token, "content": word}] if word.startswith("<") else []
    files = {"tokenizer.json": tokenizer, "chat_template.jinja": TEMPLATE.encode()}
    return altered(folder / "reciter", files=files)
