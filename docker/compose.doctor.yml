# A one-off container for the doctor, regenerate, extract, bench or serve:
# the trainer's, but seeing every GPU and the host's processes.
services:
  trainer:
    pid: host
    init: false
    environment:
      NVIDIA_DISABLE_REQUIRE: "1"  # or an old driver would stop the container before the doctor could say so
    deploy:
      resources:
        reservations:
          devices: !override
            - {driver: nvidia, count: all, capabilities: [gpu]}
