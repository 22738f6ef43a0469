"""The format of recorded traffic. The plugin in vLLM shares it, so it imports nothing else of draftline's."""
