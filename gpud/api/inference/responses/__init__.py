"""OpenAI's Responses API. Nothing is stored."""
