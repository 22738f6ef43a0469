name: ci

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room, and install sshd
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
          sudo apt-get update
          sudo apt-get install --yes openssh-server
      - name: Test
        run: make test
        env:
          # The tests' vLLM needs a CPU build of torch. Set this repository variable to PyTorch's CPU index.
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /opt/hostedtoolcache
      - name: Build the GPU image
        run: make build
      - name: Import its packages
        run: >
          docker run --rm --entrypoint python3 draftline:cuda
          -c 'import deepspeed, pynvml, speculators, torch, transformers, vllm'
