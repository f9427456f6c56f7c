# The server, for NVIDIA GPUs. See docs/deployment.md.
ARG CUDA_VERSION=13.0.2

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    cmake libfmt-dev libpcre2-dev libssl-dev ninja-build nlohmann-json3-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
ARG ARCHITECTURES="80;89;90a"
RUN python3 -m venv /opt/tokenmill && /opt/tokenmill/bin/pip install --no-cache-dir \
    -C cmake.define.TOKENMILL_CUDA=ON \
    -C "cmake.define.TOKENMILL_CUDA_ARCHITECTURES=${ARCHITECTURES}" "/source[serve,cuda,vision]"

FROM nvidia/cuda:${CUDA_VERSION}-base-ubuntu24.04
# tini passes signals on, which a first process would ignore while the model loads.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/* && install -d -o 1000 -g 1000 /cache
COPY --from=build /opt/tokenmill /opt/tokenmill
ENV PATH=/opt/tokenmill/bin:${PATH} HF_HOME=/cache
USER 1000:1000
EXPOSE 8000
ENTRYPOINT ["tini", "--", "tokenmill", "serve", "--host", "0.0.0.0"]
CMD ["--help"]
