# A DLC's folders. The harness appends the ENV and LABEL lines of the DLC in question; `dlc-matrix spec` lists them.
ARG BASE
FROM ${BASE}
ARG FOLDERS
# AWS's checks also want an image with nothing left over from its build.
RUN mkdir -p ${FOLDERS} && find /tmp /var/tmp -mindepth 1 -delete && rm -rf /root/.cache
