# From the repository's root:  docker build -f docker/Dockerfile --target nvidia -t clsched .   (or --target cpu)
# BASE is any Debian or Ubuntu image whose python3 is 3.11 or later.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv ca-certificates
COPY . /src
# The optional secret is a pip.conf, for those who install from an index of their own.
RUN --mount=type=secret,id=pip,target=/etc/pip.conf python3 -m venv /opt/clsched \
    && /opt/clsched/bin/pip install --no-cache-dir -c /src/constraints.txt '/src[formats,web]'

# The bundled PoCL cannot start on the newest CPUs. Without it, the NVIDIA image also has nothing to fall back to.
RUN /opt/clsched/bin/pip uninstall -y pocl-binary-distribution

FROM python AS runtime
RUN useradd --system --uid 10001 --home-dir /cache clsched && install -d -o clsched -m 1777 /cache \
    && install -d -o clsched -m 700 /state
# /cache holds compiled kernels, and may be lost at any time. /state is for a volume, with --state-dir.
ENV PATH=/opt/clsched/bin:$PATH \
    XDG_CACHE_HOME=/cache CUDA_CACHE_PATH=/cache/nvidia TMPDIR=/cache \
    CLSCHED_LISTEN=0.0.0.0:50051 CLSCHED_HEALTH=0.0.0.0:50052 CLSCHED_WEB_LISTEN=0.0.0.0:8080
COPY docker/healthcheck.py /opt/healthcheck.py
VOLUME /cache
EXPOSE 50051 50052 50053 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python", "/opt/healthcheck.py"]
ENTRYPOINT ["clsched"]
CMD ["serve"]

FROM runtime AS cpu
# PoCL links its kernels with the system's linker and C runtime.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev pocl-opencl-icd \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/clsched /opt/clsched
ENV CLSCHED_DEVICE=cpu
USER 10001

FROM runtime AS nvidia
# The container toolkit mounts the driver's library, but not the file that tells OpenCL about it.
RUN mkdir -p /etc/OpenCL/vendors && echo libnvidia-opencl.so.1 >/etc/OpenCL/vendors/nvidia.icd
COPY --from=build /opt/clsched /opt/clsched
ENV CLSCHED_DEVICE=gpu NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
USER 10001
