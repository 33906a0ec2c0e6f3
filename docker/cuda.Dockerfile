# Encoding, training, evaluation and serving on a GPU: no JVM, no Airflow. From the repository's root:
#   docker build -f docker/cuda.Dockerfile -t longhist-cuda .
# torch's wheels bring CUDA 13, for which the node needs NVIDIA's driver 580 or later. For a driver from 525 on, add
#   --build-arg CUDA_MAJOR=12 --build-arg TORCH_INDEX=URL
# with PyTorch's index of CUDA 12.6 builds (cu126).
FROM debian:bookworm-slim

# Triton compiles its kernels' launchers with gcc, against Python's headers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 50000 longhist \
    && python3 -m venv /opt/longhist
# GKE mounts the driver under /usr/local/nvidia; NVIDIA's container toolkit reads the last variable.
ENV PATH=/opt/longhist/bin:$PATH LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility

ARG CUDA_MAJOR=13
ARG TORCH_INDEX=
# With this, NVIDIA's container toolkit refuses a driver that is too old, and says so.
ENV NVIDIA_REQUIRE_CUDA="cuda>=${CUDA_MAJOR}.0"
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && python -c "from torch.version import cuda; assert str(cuda).startswith('$CUDA_MAJOR.'), f'This torch has CUDA {cuda}'"

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[evaluate,serve,train]'

USER 50000
WORKDIR /home/longhist
CMD ["longhist", "--help"]
