# The whole job at laptop scale: no GPU, no Docker and no vLLM. `make demo` runs this.
run:
  dir: runs/smollm2-cpu
  device: cpu
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  layers: [1, 14, 27]
drafter:  # small in every direction: on a CPU, more steps do more good than more weights
  layers: 2
  block_size: 4
  ffn_size: 512
  vocab_size: 2048
data:
  files: [sample:instructions, sample:code]
  max_tokens: 512
  regenerate: true
  max_new_tokens: 128
server:
  engine: transformers
train:
  passes: 12
  anchors_per_token: 0.25
  batch_tokens: 800
  pack_tokens: 256
  pack_anchors: 64
  loss: kl
  position_weights: decay
  lr: 8e-4
  weight_decay: 0.1
  validate_every: 50
