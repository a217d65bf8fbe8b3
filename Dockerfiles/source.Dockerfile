# One package that is built in the finished environment. The context holds requirements.txt, which names either a
# source archive with its hash or the git checkout in ./source.
ARG BASE
FROM ${BASE}
ARG OPTIONS
RUN --mount=type=bind,target=/run/context,rw \
    --mount=type=secret,id=network --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    set -e; \
    if [ -f /run/secrets/network ]; then . /run/secrets/network; fi; \
    cd /run/context; \
    uv pip install --python /opt/conda/bin/python --no-config --no-cache --no-deps \
        --index-strategy unsafe-best-match ${OPTIONS} -r requirements.txt
