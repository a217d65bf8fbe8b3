# One layer of pinned packages. The context holds requirements.txt, with hashes.
ARG BASE
FROM ${BASE}
# The hashes decide what is installed, so any index may supply a file. No cache: it would double the disk used.
RUN --mount=type=bind,target=/run/context \
    --mount=type=secret,id=network --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    set -e; \
    if [ -f /run/secrets/network ]; then . /run/secrets/network; fi; \
    uv pip install --python /opt/conda/bin/python --no-config --no-cache --compile-bytecode \
        --no-deps --require-hashes --index-strategy unsafe-best-match -r /run/context/requirements.txt
