"""Compiles transformers models. Importing this imports transformers."""

from burnish._torch.huggingface.draft import Draft, capture_model, compile_model
from burnish._torch.huggingface.model import CompiledTransformer

__all__ = ["CompiledTransformer", "Draft", "capture_model", "compile_model"]
