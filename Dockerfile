# Both services use this image. For the CPU variant, add --build-arg DEVICE=cpu --build-arg BASE=ubuntu:24.04
#
# CUDA 13.0 is what the locked torch is built for, and covers Hopper and Blackwell (sm_120). It must be a devel
# image, as FlashInfer runs nvcc. Any Debian or Ubuntu base whose python3 is 3.11 or 3.12 will do.
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04

FROM ${BASE} AS system
ARG DEVICE=cuda
# Triton and torch.compile build C and C++ against Python's headers, at run time.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates python3-venv $([ "$DEVICE" = cpu ] || echo g++ python3-dev) \
    && rm -rf /var/lib/apt/lists/*

FROM system AS packages
ARG DEVICE=cuda
ARG PIP_EXTRA_INDEX_URL
COPY docker/install.sh docker/kernels.sh docker/requirements-${DEVICE}.txt /build/docker/
RUN PIP_NO_CACHE_DIR=1 /build/docker/install.sh /opt/venv "$DEVICE"

# A change of source repeats only this stage, and the last copy.
FROM packages AS project
COPY pyproject.toml README.md LICENSE /build/
COPY configs /build/configs
COPY src /build/src
RUN /opt/venv/bin/pip install --no-deps --no-build-isolation --no-index --root /out /build \
    && chmod -R a+rX /out

FROM packages
# Every compiler keeps its cache under HOME, which Compose mounts. USER is for a user id that has no name here.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/cache/home \
    HF_HOME=/cache/huggingface \
    TORCHINDUCTOR_CACHE_DIR=/cache/home/inductor \
    USER=draftline \
    PYTHONUNBUFFERED=1
RUN install -d -m 1777 /cache/home /cache/huggingface
COPY docker/entrypoint.sh /usr/local/bin/entrypoint
RUN chmod 755 /usr/local/bin/entrypoint
COPY --from=project /out /
USER 1000:1000
ENTRYPOINT ["entrypoint", "draftline"]
CMD ["--help"]
