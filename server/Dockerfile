# Build from the repository's root. The last stage is the server; the others serve the demo.
FROM python:3.11-slim AS base
# Volumes take their ownership from these folders.
RUN useradd --create-home --uid 10001 veilvit \
 && install -d -o veilvit -g veilvit /data /keys /cache /handover
ENV PYTHONUNBUFFERED=1
WORKDIR /home/veilvit

FROM base AS client
RUN --mount=target=/src pip install --no-cache-dir -c /src/constraints.txt /src
USER veilvit

FROM base AS owner
RUN --mount=target=/src pip install --no-cache-dir -c /src/constraints.txt "/src[owner]"
ENV VEILVIT_HOME=/keys HF_HOME=/cache
USER veilvit

FROM base AS server
RUN --mount=target=/src pip install --no-cache-dir -c /src/constraints.txt "/src[server]"
ENV VEILVIT_DATA=/data
USER veilvit
VOLUME /data
EXPOSE 8420
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
  CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8420/v2/health/ready', trust_env=False).raise_for_status()"]
CMD ["veilvit-server", "serve", "--host", "0.0.0.0", "--port", "8420"]
