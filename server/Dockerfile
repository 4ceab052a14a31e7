# Build from the repository's root. The last stage is the server; the others serve the demo and the
# gateway. Libraries are installed before the source is looked at, so an edit rebuilds little.
ARG BASE=python:3.11-slim

FROM ${BASE} AS base
# Volumes take their ownership from these folders.
RUN useradd --create-home --uid 10001 veilvit \
 && install -d -o veilvit -g veilvit /data /keys /cache /handover
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/lock/constraints.txt
WORKDIR /home/veilvit
COPY constraints.txt pyproject.toml server/requirements.py /lock/
RUN python /lock/requirements.py > /lock/client.txt && pip install -r /lock/client.txt

FROM base AS libraries
# PyPI's torch brings several gigabytes of CUDA. For a GPU, set this to nothing.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install ${TORCH_INDEX:+--no-deps --index-url "$TORCH_INDEX"} torch torchvision \
 && python /lock/requirements.py owner server > /lock/parties.txt \
 && pip install -r /lock/parties.txt

FROM base AS client
RUN --mount=target=/src pip install --no-deps /src
USER veilvit

FROM libraries AS parties
RUN --mount=target=/src pip install --no-deps /src
USER veilvit

FROM parties AS owner
ENV VEILVIT_HOME=/keys HF_HOME=/cache

FROM parties AS server
ENV VEILVIT_DATA=/data
VOLUME /data
EXPOSE 8420
CMD ["veilvit-server", "serve", "--host", "0.0.0.0", "--port", "8420"]
