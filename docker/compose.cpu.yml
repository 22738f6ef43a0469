# This runs the stack with no GPU, on the transformers engine. `make` adds this file when run.device is cpu.
services:
  server:
    image: ${COMPOSE_PROJECT_NAME}:cpu
    build:
      args: {DEVICE: cpu, BASE: "${BASE:-ubuntu:24.04}"}
    ulimits: !reset {}
    deploy: !reset {}
  trainer:
    image: ${COMPOSE_PROJECT_NAME}:cpu
    environment: {DRAFTLINE_SERVER_GPUS: "", DRAFTLINE_TRAINER_GPUS: ""}
    ulimits: !reset {}
    deploy: !reset {}
