# The job on SmolLM2-1.7B, for long_context.py, drift.py, recipes.py and race.py. The files are GSM8K's training and
# test questions, by Cobbe and others at OpenAI.
target:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
drafter:
  layers: 5
  block_size: 16
data:
  files: [gsm8k_train.jsonl]
  max_samples: 3600
  temperature: 0
  max_tokens: 640
  max_new_tokens: 256
  validation_tokens: 49152
train:
  batch_tokens: 8192
  pack_tokens: 12288
  pack_anchors: 1024
bench:
  prompts: [gsm8k_test.jsonl]
  extra_args: [--kv-cache-memory-bytes=10G, --gpu-memory-utilization=0.1]  # Several processes share the GPU.
