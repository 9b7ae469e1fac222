"""GGUF files, as llama.cpp writes them, put into the terms of a transformers checkpoint."""
