"""From a conversation to tokens, and from tokens to reasoning, content and tool calls."""
