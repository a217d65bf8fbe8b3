# Adds packages to an existing image without moving what it has. The context holds requirements.txt, the image's own
# pins as installed.txt, what to leave out as without.txt, and uv as ./conda/bin/uv, which stays out of the image.
ARG BASE
FROM ${BASE}
USER root
ARG PYTHON
ARG OPTIONS
RUN --mount=type=bind,target=/run/context \
    --mount=type=secret,id=network --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    set -e; \
    if [ -f /run/secrets/network ]; then . /run/secrets/network; fi; \
    cd /run/context; \
    conda/bin/uv pip install --python "${PYTHON}" --break-system-packages --no-config --no-cache ${OPTIONS} \
        -r requirements.txt -c installed.txt --excludes without.txt
