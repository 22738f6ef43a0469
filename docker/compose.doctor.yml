# The doctor, regenerate, extract, bench and serve each run in a one-off container.
# It is like the trainer's, but it sees every GPU and the host's processes.
services:
  trainer:
    pid: host
    init: false
    environment:
      NVIDIA_DISABLE_REQUIRE: "1"  # Otherwise an old driver stops the container before the doctor can report it.
    deploy:
      resources:
        reservations:
          devices: !override
            - {driver: nvidia, count: all, capabilities: [gpu]}
