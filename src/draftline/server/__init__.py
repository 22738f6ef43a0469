"""The hidden-state server. Both engines, vLLM and transformers, speak vLLM's protocol."""
