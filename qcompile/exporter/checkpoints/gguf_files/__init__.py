"""GGUF: llama.cpp's files."""
