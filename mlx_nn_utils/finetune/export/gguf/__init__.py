"""GGUF, the one file that llama.cpp, Ollama and LM Studio run.

The merge already rounds to what GGUF holds, so writing the file changes no weight that was checked.
"""

from .file import describe, usage, write_file
from .tensors import CONTAINER

__all__ = ["CONTAINER", "describe", "usage", "write_file"]
