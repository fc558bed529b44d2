# vLLM's image with kvconnector, for the engines and for the node agent. From the repository's root, with BuildKit:
#   docker build --file deploy/Dockerfile --tag REGISTRY/vllm-kvconnector:0.2.0 .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.33.0
FROM ${VLLM_IMAGE}

# The clients of the shared tiers. Mooncake's wheel depends on the version of CUDA, so it is left to the base image.
ARG EXTRAS=s3,valkey

USER 0
# A C kernel that fails to compile does not fail the installation, so it is imported.
RUN --mount=type=bind,target=/src,rw \
    uv pip install --system --no-cache "/src[${EXTRAS}]" \
    && python3 -I -c "import kvconnector.memory._kernel" \
    && kvconnector --version

# The base image's user `vllm`. The kubelet can check runAsNonRoot only against a number.
USER 2000
WORKDIR /home/vllm
