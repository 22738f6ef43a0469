# A smaller job than middle.yaml's. The files are GSM8K's training and test questions, by Cobbe and others at OpenAI.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
drafter:
  architecture: dflash2
  layers: 5
  block_size: 16
  windows: [null, null, null, null, null]  # as the peer is run
data:
  files: [gsm8k_train.jsonl]
  temperature: 0
  max_tokens: 640
  max_new_tokens: 256
  validation_tokens: 131072
handoff:
  quota: 19GiB  # All the states fit in the window.
train:
  batch_tokens: 8192
  pack_tokens: 12288
  pack_anchors: 1024
  validate_every: 175
  checkpoint_every: 100000
bench:
  prompts: [gsm8k_test.jsonl]
  concurrency: [1, 32]
  requests_per_stream: 16
  extra_args: [--kv-cache-memory-bytes=2G, --gpu-memory-utilization=0.05]  # The servers share the GPU.
