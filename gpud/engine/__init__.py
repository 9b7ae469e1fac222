"""The built-in backend: decoder, KV cache, batcher, sampling and text."""
