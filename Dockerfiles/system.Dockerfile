# System packages, on any Debian, Ubuntu or Amazon Linux image.
ARG BASE
FROM ${BASE}
USER root
ARG PACKAGES
RUN --mount=type=secret,id=network --mount=type=secret,id=certificates --mount=type=secret,id=apt \
    set -e; \
    if [ -f /run/secrets/network ]; then . /run/secrets/network; fi; \
    if ! command -v apt-get >/dev/null; then \
        dnf install --assumeyes $(echo ${PACKAGES} | sed 's/g++/gcc-c++ findutils/'); \
        exec dnf clean all; \
    fi; \
    export DEBIAN_FRONTEND=noninteractive; \
    # A dead vendor repository in the base matters only if a package is then missing.
    apt-get update || true; \
    apt-get install --yes --no-install-recommends -o Dpkg::Options::=--force-unsafe-io ${PACKAGES}; \
    apt-get clean; \
    rm -rf /var/lib/apt/lists/*
