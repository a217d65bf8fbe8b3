# One layer of pinned packages. The context holds requirements.txt, with hashes.
ARG BASE
FROM ${BASE}
# The hashes decide what is installed, so any index may supply a file. No cache: it would double the disk used.
RUN --mount=type=bind,target=/run/context \
    --mount=type=secret,id=network --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    set -e; \
    if [ -f /run/secrets/network ]; then . /run/secrets/network; fi; \
    install="uv pip install --python /opt/conda/bin/python --no-config --no-cache --no-deps --require-hashes \
        --index-strategy unsafe-best-match -r /run/context/requirements.txt"; \
    # Bytecode halves the time to import torch. uv cannot compile it for Python 3.6.
    if [ -x /opt/conda/bin/python3.6 ]; then \
        $install; \
        python -m compileall -qq -j 0 /opt/conda/lib/python3.6/site-packages || true; \
    else \
        $install --compile-bytecode; \
    fi
