# The layered Dockerfile: torch in a layer that its cells share, the rest on top, and pip's cache kept between builds.
ARG BASE
FROM ${BASE}
ARG CACHE
COPY torch.txt /pins/
RUN --mount=type=cache,id=${CACHE},target=/root/.cache/pip \
    --mount=type=secret,id=network --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    . /run/secrets/network && env -u PIP_NO_CACHE_DIR pip install --no-deps -r /pins/torch.txt
COPY rest.txt /pins/
RUN --mount=type=cache,id=${CACHE},target=/root/.cache/pip \
    --mount=type=secret,id=network --mount=type=secret,id=certificates --mount=type=secret,id=netrc \
    . /run/secrets/network && env -u PIP_NO_CACHE_DIR pip install --no-deps -r /pins/rest.txt
