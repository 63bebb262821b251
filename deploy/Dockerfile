# From the top of the checkout:
#
#   docker build -f deploy/Dockerfile -t fedmq .                            a node, or a researcher
#   docker build -f deploy/Dockerfile -t fedmq-broker --target broker .     the same, with RabbitMQ
#
# BASE must be a Debian with Python 3.11 or later. Without torch among the EXTRAS, it is much smaller.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
ARG EXTRAS=torch,excel,packages,databases,dicom
# For a mirror, or for a build of torch without CUDA. Add the packages that your plans import to PACKAGES.
ARG PIP_OPTIONS=""
ARG PACKAGES=""
COPY . /source
RUN python3 -m venv /opt/fedmq \
 && /opt/fedmq/bin/pip install --no-cache-dir ${PIP_OPTIONS} "/source[${EXTRAS}]" ${PACKAGES}

FROM ${BASE} AS runtime
COPY --from=build /opt/fedmq /opt/fedmq
RUN useradd --system --uid 10001 --home-dir /var/lib/fedmq fedmq \
 && install -d -o fedmq -g fedmq -m 700 /var/lib/fedmq /var/lib/fedmq-state
# What fedmq keeps in XDG_STATE_HOME tells it that a home was restored, so it has a volume of its own.
ENV PATH=/opt/fedmq/bin:${PATH} FEDMQ_HOME=/var/lib/fedmq XDG_STATE_HOME=/var/lib/fedmq-state PYTHONUNBUFFERED=1
ENTRYPOINT ["fedmq"]

FROM runtime AS broker
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends rabbitmq-server \
 && rm -rf /var/lib/apt/lists/*
USER 10001
VOLUME /var/lib/fedmq /var/lib/fedmq-state
EXPOSE 5671
HEALTHCHECK --interval=10s --start-period=90s \
  CMD ["python3", "-c", "import socket; socket.create_connection(('127.0.0.1', 5671), 3)"]
CMD ["broker", "start", "/var/lib/fedmq", "--listen", "0.0.0.0:5671"]

FROM runtime AS node
USER 10001
VOLUME /var/lib/fedmq /var/lib/fedmq-state
HEALTHCHECK --interval=30s --timeout=15s --start-period=30s CMD ["fedmq", "node", "status"]
CMD ["node", "start", "--log-format", "json"]
