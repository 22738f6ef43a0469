# The job of drift.py, which gives it its data. The served model and the tuning share one GPU.
target:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
drafter:
  layers: 5
  block_size: 16
data:
  temperature: 0
  max_tokens: 640
  max_new_tokens: 256
  validation_tokens: 49152
bench:
  extra_args: [--gpu-memory-utilization=0.2]
