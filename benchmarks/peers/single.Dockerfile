# The simple Dockerfile: one pip install for each cell, as most projects have it.
ARG BASE
FROM ${BASE}
RUN --mount=type=bind,target=/pins \
    --mount=type=secret,id=network --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    . /run/secrets/network && pip install --no-cache-dir -r /pins/torch.txt -r /pins/rest.txt
