# The reference job: a 1.92B DFlash 2 drafter for Qwen3.6-27B, on one node with eight GPUs of 96 GB.
run:
  dir: runs/qwen3.6-27b
  seed: 0
target:
  model: Qwen/Qwen3.6-27B
  layers: [1, 16, 31, 46, 61]  # outputs of these layers, counted from 0
drafter:
  init: z-lab/Qwen3.6-27B-DFlash  # by Z Lab. null starts from scratch.
  architecture: dflash2  # This upgrades the published drafter, which is a DFlash.
  layers: 5
  mask_token_id: 248070  # the published drafter's
data:
  files:  # about 910,000 public conversations. For your own: [data/train.jsonl]; docs/data.md has the forms.
    # Instructions, mathematics and code, by Ai2. ODC-BY-1.0; some of its parts are for non-commercial use only.
    - {hub: allenai/tulu-3-sft-mixture, count: 600000}
    # Long chats: UltraChat by Tsinghua's NLP group, filtered by Hugging Face. MIT.
    - {hub: HuggingFaceH4/ultrachat_200k, split: train_sft, count: 100000}
    # Code, some 111,000 rows. Apache-2.0.
    - {hub: theblackcat102/evol-codealpaca-v1}
    # Tool calls: Glaive's, some 100,000 rows. Apache-2.0.
    - {hub: hiyouga/glaive-function-calling-v2-sharegpt}
  # `draftline plan` models the hours that this many take on your node.
  # To train from scratch on all of them, set this and drafter.init to null.
  max_samples: 100000
  # These say how the model is served, and are Qwen's own settings for thinking. Every stage follows them.
  thinking: true
  temperature: 1.0
  top_p: 0.95
  top_k: 20
  max_tokens: 8192
  max_new_tokens: 7168
  validation_share: 0.01
  validation_tokens: 131072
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
  max_steps: null
  # A step this large spreads the traffic between GPUs that have only PCIe. With under 10,000 rows, use 49152.
  batch_tokens: 491520
  pack_tokens: 12288  # Each pack quantises the weights again, so large ones are faster.
  pack_anchors: 1024
  validate_every: 250
  checkpoint_every: 250
bench:
  max_new_tokens: 1024  # Whole responses would make the benchmark take hours.
