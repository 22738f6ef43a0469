# This runs the hidden-state server and the trainer. `make test-run` and `make train` add checks and cleanup, and
# mount whatever else the config names. The settings are in .env; docs/running.md explains them.
name: draftline

# Compose can't split a variable into a list. NVIDIA's runtime hook accepts "0,1" as one id, but a host that has only CDI
# does not, so `make` overrides these reservations with real lists.
x-gpus:
  server: &server-gpus ${SERVER_GPUS:-0,1}
  trainer: &trainer-gpus ${TRAINER_GPUS:-2,3,4,5,6,7}

# Folders keep the paths that they have on the host, so that every path in a log or a drafter is true there.
x-paths:
  runs: &runs ${DRAFTLINE_RUNS_DIR:-${PWD:-/project}/runs}
  data: &data ${DRAFTLINE_DATA_DIR:-${PWD:-/project}/data}

x-environment: &environment
  HF_TOKEN: ${HF_TOKEN:-}
  VLLM_API_KEY:
  WANDB_API_KEY:
  WANDB_BASE_URL:
  WANDB_MODE:
  HF_HOME: /cache/huggingface  # In .env, this would name a folder on the host.
  HF_ENDPOINT:
  HF_HUB_OFFLINE:
  NCCL_P2P_DISABLE:
  RUN_AS:
  DRAFTLINE_RUNS_DIR: *runs
  DRAFTLINE_DATA_DIR: *data
  DRAFTLINE_HOST_HOME: ${HOME:-}
  DRAFTLINE_VOLUME: /states

x-service: &service
  image: ${COMPOSE_PROJECT_NAME}:cuda
  pull_policy: never
  user: ${RUN_AS:-0:0}  # docker/entrypoint.sh switches from root to the config's owner.
  working_dir: ${PWD:-/project}
  env_file: [{path: .env, required: false}]  # So NCCL's and vLLM's own settings reach the containers too.
  init: true
  shm_size: 16gb
  ulimits: {memlock: -1, stack: 67108864}  # NCCL pins memory, and needs a deep stack.
  logging:
    driver: json-file
    options: {max-size: 50m, max-file: "4"}
  volumes:
    - {type: volume, source: states, target: /states}
    - {type: bind, source: "${RUNS_DIR:-./runs}", target: *runs, bind: {create_host_path: true}}
    - {type: bind, source: "${DATA_DIR:-./data}", target: *data, read_only: true, bind: {create_host_path: true}}
    - type: bind
      source: ${MODEL_CACHE:-~/.cache/huggingface}
      target: /cache/huggingface
      bind: {create_host_path: true}
    - type: bind
      source: ${WORK_CACHE:-~/.cache/draftline-stack}
      target: /cache/home
      bind: {create_host_path: true}
    - type: bind
      source: ${CONFIG:-configs/qwen3.6-27b.yaml}
      target: /etc/draftline/job.yaml
      read_only: true
      bind: {create_host_path: false}

services:
  # The server publishes no port. It ends by itself when the trainer ends, or if no trainer starts.
  server:
    <<: *service
    build:
      context: .
      args: [BASE]
    command: serve /etc/draftline/job.yaml --paired ${SET:-}
    hostname: server
    environment: *environment
    stop_grace_period: 1m
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as web; web.urlopen('http://server:8000/health', timeout=5)"]
      interval: 30s
      start_period: 1h  # The first start downloads and compiles a 27B model.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: [*server-gpus], capabilities: [gpu]}

  trainer:
    <<: *service
    command: train /etc/draftline/job.yaml --paired ${SET:-} server.host=server server.port=8000
    # The trainer waits for the server's health itself, and prepares its data meanwhile.
    # This only makes Compose stop it first, while the server can still feed its last step.
    depends_on: [server]
    environment:
      <<: *environment
      DRAFTLINE_SERVER_GPUS: *server-gpus
      DRAFTLINE_TRAINER_GPUS: *trainer-gpus
    stop_grace_period: 11m  # The workers need this time to save a checkpoint.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: [*trainer-gpus], capabilities: [gpu]}

volumes:
  # The volume is in memory, which is freed when the last container that mounts it ends.
  # `make` sizes it from handoff.quota.
  states:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=${VOLUME_SIZE:-66g},mode=1777"}
