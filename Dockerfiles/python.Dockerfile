# Python and uv from conda-forge, in /opt/conda as in most DLCs. The context holds them as ./conda.
ARG BASE
FROM ${BASE}
USER root
COPY conda /opt/conda
ENV PATH=/opt/conda/bin:${PATH} \
    LANG=C.UTF-8 \
    LC_ALL=C.UTF-8 \
    PYTHONIOENCODING=UTF-8 \
    PYTHONUNBUFFERED=1
# Unpacking made conda's bytecode stale, and each container would compile it again.
# A few files in the library are test data that is not meant to compile.
RUN python -V && (python -m compileall -qq -j 0 /opt/conda/lib/python3* || true)
