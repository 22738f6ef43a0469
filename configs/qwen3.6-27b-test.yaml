# The reference job in test mode: the same models on the same GPUs, for 100 shipped samples and one epoch.
run:
  dir: runs/qwen3.6-27b-test
  seed: 0
target:
  model: Qwen/Qwen3.6-27B
  layers: [1, 16, 31, 46, 61]  # outputs of these layers, counted from 0
drafter:
  init: z-lab/Qwen3.6-27B-DFlash
  init_optional: true  # if it is gated or out of reach, the test starts from scratch
  layers: 5
  block_size: 16
  windows: [2048, 2048, 2048, 2048, null]
  mask_token_id: 248070  # the published drafter's
data:
  files: [sample:instructions, sample:code, sample:tools]
  max_samples: 100
  max_tokens: 4096
  regenerate: false
server:
  engine: vllm
  tensor_parallel: 2  # SERVER_GPUS in .env overrides this
  port: 8000
  extra_args: []
  env: {}
handoff:
  dir: null
  quota: 64GiB
train:
  workers: null  # one for each of the trainer's GPUs: six on the reference node
  epochs: 1
  passes: 6
  min_steps: 24  # the samples are short, so they get more passes, in steps near the full job's size
  max_steps: null
  pack_tokens: 12288  # with these, a worker's part of a step is one pack
  pack_anchors: 1024
  lr: 6e-4
  checkpoint_every: 500
