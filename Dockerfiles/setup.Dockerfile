# The matrix's `setup` commands. The context holds them as setup.sh.
ARG BASE
FROM ${BASE}
RUN --mount=type=bind,target=/run/context \
    --mount=type=secret,id=network --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    --mount=type=secret,id=apt \
    set -e; \
    if [ -f /run/secrets/network ]; then . /run/secrets/network; fi; \
    bash -e -o pipefail /run/context/setup.sh
