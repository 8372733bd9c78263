"""Run the routed experts of a transformers model in moeq."""

from moeq.transformers._accelerate import accelerate
from moeq.transformers._pretrained import from_pretrained

__all__ = ["accelerate", "from_pretrained"]
