# The whole job at laptop scale: no GPU, no Docker and no vLLM. `make demo` runs this.
run:
  dir: runs/smollm2-cpu
  device: cpu
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
drafter:
  layers: 1
  block_size: 4
  vocab_size: 2048
data:
  files: [sample:instructions, sample:code]
  max_tokens: 512
  regenerate: true
  max_new_tokens: 128
server:
  engine: transformers
train:
  lr: 2e-3
