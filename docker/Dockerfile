# The CPU image. From the repository's root: docker build -f docker/Dockerfile -t kvbaton:0.1.0 .

# Any Debian or Ubuntu whose python3 is 3.11 or later.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS python
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS builder
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-dev python3-venv
RUN python3 -m venv /opt/kvbaton
ENV PATH=/opt/kvbaton/bin:$PATH PIP_NO_CACHE_DIR=1

# pip's arguments for torch, whose default build would bring gigabytes of CUDA libraries.
ARG TORCH="torch==2.13.0 --index-url=https://download.pytorch.org/whl/cpu"
# The secret `pip` is an optional pip.conf. The import compiles the small part of torch that is ever loaded.
RUN --mount=type=secret,id=pip,target=/etc/pip.conf pip install --no-compile ${TORCH} && python -c "import torch"
# torch's C++ tests and headers are a quarter of its size.
RUN cd /opt/kvbaton/lib/python3*/site-packages/torch && rm -rf test bin/test_* include

ARG EXTRAS=""
COPY . /src
RUN --mount=type=secret,id=pip,target=/etc/pip.conf pip install "/src${EXTRAS:+[$EXTRAS]}"

FROM python
RUN groupadd --gid 10001 kvbaton \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home kvbaton \
    && install -d -o 10001 -g 10001 /cache
COPY --from=builder /opt/kvbaton /opt/kvbaton
ENV PATH=/opt/kvbaton/bin:$PATH HOME=/tmp HF_HOME=/cache/huggingface KVBATON_CACHE=/cache/kvbaton
USER 10001:10001
EXPOSE 8000 50051
ENTRYPOINT ["kvbaton"]
CMD ["serve", "--host=0.0.0.0"]
