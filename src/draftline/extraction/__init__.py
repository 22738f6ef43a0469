"""This is the hidden-state server. Both of its engines, vLLM and transformers, use vLLM's protocol."""
