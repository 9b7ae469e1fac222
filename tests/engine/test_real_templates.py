"""Each family's real chat template, from llama.cpp's source, takes a conversation with tools and loses nothing."""

import json

import pytest

from gpud.engine.text.chat import Chat, Conversation
from gpud.engine.text.events import ToolCall
from gpud.engine.text.output_parser import OutputParser
from gpud.engine.text.own_templates import own_template
from tests.support.llama_source import source

pytestmark = pytest.mark.slow

# The format of calls, and the marker that ends the model's turn.
TEMPLATES = {
    "GLM-4.6": ("GLM-4.5", "<|observation|>"),
    "GLM-4.7-Flash": ("GLM-4.5", "<|observation|>"),
    "Kimi-K2-Instruct": ("Kimi-K2", "<|im_end|>"),
    "Kimi-K2-Thinking": ("Kimi-K2", "<|im_end|>"),
    "MiniMax-M2": ("MiniMax-M2", "[e~["),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("Qwen3-Coder", "<|im_end|>"),
    "NVIDIA-Nemotron-Nano-v2": ("Nemotron Nano 2", "<SPECIAL_12>"),
    "Qwen-Qwen2.5-7B-Instruct": ("Hermes", "<|im_end|>"),
    "Qwen-Qwen3-0.6B": ("Hermes", "<|im_end|>"),
    "Qwen3-Coder": ("Qwen3-Coder", "<|im_end|>"),
    "Qwen3.5-4B": ("Qwen3-Coder", "<|im_end|>"),
    "deepseek-ai-DeepSeek-V3.2": ("DeepSeek-V3.2", "<\uff5cend"),
    "deepseek-ai-DeepSeek-V4": ("DeepSeek-V4", "<\uff5cend"),
    "google-gemma-4-31B-it": ("Gemma 4", "<|tool_response>"),
    "ibm-granite-granite-4.0": ("Hermes", "<|end_of_text|>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("Llama 3", "<|eot_id|>"),
    "meta-llama-Llama-3.3-70B-Instruct": ("Llama 3", "<|eot_id|>"),
    "openai-gpt-oss-120b": ("gpt-oss", "<|call|>"),
    "deepseek_v32": ("DeepSeek-V3.2", "<\uff5cend"),
    "deepseek_v4": ("DeepSeek-V4", "<\uff5cend"),
    "qwen4": ("Qwen3-Coder", "<|im_end|>"),
}
SCHEMA = {
    "path": {"type": "string", "description": "Where it goes"},
    "text": {"type": "string", "description": "What it says"},
    "mode": {"type": "object", "properties": {"backups": {"type": "integer", "maximum": 4711}}},
}
FUNCTIONS = [
    {"name": "write_file", "description": "Stores a text", "parameters": {"type": "object", "properties": SCHEMA}},
    {"name": "tell_time", "description": "Reads the clock"},
]
ARGUMENTS = {"path": "9021", "text": ' say "é, a:b"\n\tC:\\new 5"\n', "mode": {"backups": 2}}


def calling(words, **arguments):
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": a}} for name, a in arguments.items()
    ]
    return {"role": "assistant", "content": words, "reasoning_content": "Pondering", "tool_calls": calls}


MESSAGES = [
    {"role": "system", "content": "Be exact"},
    {"role": "user", "content": "First question"},
    {"role": "assistant", "content": "First answer", "reasoning_content": "Musing"},
    {"role": "user", "content": "Second question"},
    calling("One moment", write_file=ARGUMENTS, tell_time={}),
    {"role": "tool", "content": "All stored", "tool_call_id": "write_file"},
    {"role": "tool", "content": "Half past nine", "tool_call_id": "tell_time"},
]


def chat(name):
    text = own_template(name) or (source() / "models" / "templates" / f"{name}.jinja").read_text()
    return Chat(text, {"bos_token": "<s>", "eos_token": "</s>"})


@pytest.mark.parametrize("name", TEMPLATES)
def test_all_reaches_the_prompt_and_the_templates_own_call_is_read_back(name):
    own, (calls, end) = chat(name), TEMPLATES[name]
    prompt, spec = own.prompt(Conversation(MESSAGES, FUNCTIONS))
    assert spec.format.calls.name == calls
    told = ["Stores a text", "Reads the clock", "Where it goes", "What it says", "backups", "4711", "9021"]
    assert [part for part in (*told, *(message["content"] for message in MESSAGES)) if part not in prompt] == []
    assert prompt.index("One moment") < prompt.index("All stored") < prompt.index("Half past nine")

    asked = MESSAGES[:2]
    before, spec = own.prompt(Conversation(asked, FUNCTIONS))
    after, _ = own.prompt(Conversation([*asked, calling("", write_file=ARGUMENTS), MESSAGES[5]], FUNCTIONS))
    start = next((n for n, letter in enumerate(before) if letter != after[n]), len(before))
    answer = after[start : after.index(end, after.index("9021"))]
    if after[start - 1] == "<":  # where the prompt began the reasoning, and the template leaves that out
        answer = "<" + answer
    events = OutputParser(spec).feed(answer, last=True)
    read = [(event.name, json.loads(event.arguments)) for event in events if isinstance(event, ToolCall)]
    assert read == [("write_file", ARGUMENTS)], answer


@pytest.mark.parametrize(
    ("family", "name", "efforts"),
    [
        ("deepseek_v32", "deepseek-ai-DeepSeek-V3.2", ["high"]),
        ("deepseek_v4", "deepseek-ai-DeepSeek-V4", [None, "none", "high", "max"]),
        ("qwen4", "Qwen3.5-4B", ["none", "medium"]),
    ],
)
def test_gpuds_own_templates_give_the_prompts_of_llama_cpps(family, name, efforts):
    """Qwen3.5 differs from its successors in having no levels, and in dropping the reasoning of earlier turns."""
    own, theirs = chat(family), chat(name)
    history = [] if family == "qwen4" else MESSAGES[1:3]
    with_arguments = [calling("One moment", write_file=ARGUMENTS), MESSAGES[5]]
    for messages, functions in (
        (MESSAGES[1:2], []),
        ([MESSAGES[0], *history, MESSAGES[3]], []),
        ([MESSAGES[0], *history, MESSAGES[3], *with_arguments, *with_arguments], FUNCTIONS),
        (MESSAGES[1:2], FUNCTIONS),
    ):
        for effort in efforts:
            conversation = Conversation(messages, functions, effort=effort)
            assert own.prompt(conversation)[0] == theirs.prompt(conversation)[0]
