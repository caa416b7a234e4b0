# Build from the repository's root: docker build -f text-generation-inference/Dockerfile -t optimum-tpu .
FROM python:3.11-slim

WORKDIR /opt/optimum-tpu
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY optimum_tpu optimum_tpu
# PyTorch only captures the model, so its CPU build will do. The default one brings 5 GB of CUDA.
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode --torch-backend cpu -c constraints.txt '.[tpu]'
COPY text-generation-inference/entrypoint.sh /entrypoint.sh

# The port and the volume are those of TGI's image.
ENV PORT=80 HF_HOME=/data OPTIMUM_TPU_CACHE=/data/optimum-tpu
WORKDIR /data
EXPOSE 80
ENTRYPOINT ["/entrypoint.sh"]
