# Takes the place of vllm/vllm-openai, with its entry point, cache folder and port. From the repository's root:
#   docker build -f configs/Dockerfile -t sconce .
#   docker run --gpus all -p 8000:8000 -v ~/.cache/huggingface:/root/.cache/huggingface sconce Qwen/Qwen2.5-7B-Instruct
FROM rust:1.95-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ make python3-venv
COPY . /src
RUN /src/scripts/build-wheel /dist

FROM debian:bookworm-slim
# Health checks that were written for vLLM's image call curl or python3.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /dist /dist
# Manifests that replace the entry point often say `vllm serve`.
RUN python3 -m venv /opt/sconce && /opt/sconce/bin/pip install --no-cache-dir "$(echo /dist/*.whl)[cuda]" \
    && ln -sf /opt/sconce/bin/sconce /usr/local/bin/sconce && ln -sf sconce /usr/local/bin/vllm
# These have NVIDIA's container runtime mount the driver.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /vllm-workspace
EXPOSE 8000
ENTRYPOINT ["sconce", "serve"]
