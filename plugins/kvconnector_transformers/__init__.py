"""kvconnector for Hugging Face transformers: `generate`, starting from the longest stored prefix."""

from kvconnector_transformers.model import CachedModel

__all__ = ["CachedModel"]
