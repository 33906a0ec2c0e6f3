# Airflow, Java and every job. From the repository's root:
#   docker build -f docker/cpu.Dockerfile -t longhist-cpu .
FROM debian:bookworm-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates openjdk-17-jre-headless procps python3-venv tini tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 50000 longhist \
    && install -d -o longhist /airflow /project/warehouse \
    && python3 -m venv /opt/longhist
ENV PATH=/opt/longhist/bin:$PATH AIRFLOW_HOME=/airflow

# torch's default build brings some 3 GB of CUDA. Name PyTorch's index of CPU builds here to leave that out.
ARG TORCH_INDEX=
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[all]' apache-airflow-providers-postgres

USER 50000
WORKDIR /home/longhist
ENTRYPOINT ["tini", "--"]
CMD ["longhist", "--help"]
