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
  architecture: dflash2  # This upgrades the published drafter, which is a DFlash.
  layers: 5
  mask_token_id: 248070  # the published drafter's
data:
  files: [sample:instructions, sample:code, sample:tools]
  max_samples: 100
  # These say how the model is served, and are Qwen's own settings for thinking. Every stage follows them.
  thinking: true
  temperature: 1.0
  top_p: 0.95
  top_k: 20
  max_tokens: 8192
  max_new_tokens: 7168
server:
  engine: vllm
  gpus: [0, 1]  # Each gets its own server. SERVER_GPUS in .env overrides this.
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
  min_steps: 24  # Short responses get more passes, so that there are enough steps to time.
  max_steps: null
  pack_tokens: 12288  # as in the full job
  pack_anchors: 1024
  checkpoint_every: 500
