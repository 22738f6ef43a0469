# The whole job at laptop scale: no GPU, no Docker and no vLLM. `make demo` runs this.
run:
  dir: runs/smollm2-cpu
  device: cpu
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  layers: [1, 14, 27]
drafter:  # On a CPU, more steps do more good than more weights, so the layers are thin.
  layers: 3
  block_size: 6
  heads: 6
  kv_heads: 6
  head_dim: 32
  ffn_size: 256
  vocab_size: 2048
data:
  files: [sample:instructions, sample:code]
  max_tokens: 512
  max_new_tokens: 128
server:
  engine: transformers
train:
  passes: 10
  anchors_per_token: 0.25
  batch_tokens: 1600  # With smaller steps, Muon's update takes most of a CPU's time.
  pack_tokens: 256
  pack_anchors: 64
  loss: kl
  optimizer: muon
  lr: 5e-3
  weight_decay: 0.4  # There is little data.
  validate_every: 50
