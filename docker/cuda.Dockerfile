# Encoding, training, evaluation and serving on a GPU: no JVM, no Airflow. From the repository's root:
#   docker build -f docker/cuda.Dockerfile -t longhist-cuda .
# torch's wheels bring the CUDA libraries, and the node brings the driver.
FROM debian:bookworm-slim

# Triton compiles its kernels' launchers with gcc, against Python's headers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 50000 longhist \
    && python3 -m venv /opt/longhist
# GKE mounts the driver under /usr/local/nvidia; NVIDIA's container toolkit reads the last variable.
ENV PATH=/opt/longhist/bin:$PATH LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility

COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt torch

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[evaluate,serve,train]'

USER 50000
WORKDIR /home/longhist
CMD ["longhist", "--help"]
