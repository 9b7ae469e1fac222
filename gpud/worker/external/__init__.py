"""Supervises outside engines, such as vLLM, SGLang and llama.cpp."""
