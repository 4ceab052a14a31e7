# PostgreSQL, an S3 bucket, two API replicas and two trainers. See docs/operating.md.
#   docker compose -f docker-compose.yml -f docker-compose.cluster.yml up
x-member: &member
  # What you have not set points to this file's own database and bucket.
  entrypoint:
    - sh
    - -ec
    - |
      if [ -z "$$VEILVIT_DATABASE_URL" ]; then
        PGPASSWORD=$$(cat /keys/postgres)
        export PGPASSWORD VEILVIT_DATABASE_URL=postgresql://veilvit@postgres:5432/veilvit
      fi
      if [ -z "$$VEILVIT_FILES_URL" ]; then
        AWS_SECRET_ACCESS_KEY=$$(cat /keys/bucket)
        unset AWS_SESSION_TOKEN
        export AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID=veilvit VEILVIT_FILES_URL=s3://veilvit/files
        export AWS_ENDPOINT=http://bucket:8333 AWS_ALLOW_HTTP=true
      fi
      exec "$$@"
    - member
  depends_on:
    postgres: { condition: service_healthy }
    bucket: { condition: service_healthy }

services:
  server:
    <<: *member
    command: [veilvit-server, serve, --host, 0.0.0.0, --port, "8420", --no-trainer]
    volumes: ["passwords:/keys:ro"]
    ports: !override ["127.0.0.1:8420-8421:8420"]
    deploy: { replicas: 2 }

  trainer:
    <<: *member
    extends: { file: docker-compose.yml, service: server }
    command: [veilvit-server, worker]
    volumes: ["passwords:/keys:ro"]
    ports: !reset []
    healthcheck: !override { disable: true }
    deploy: { replicas: 2 }

  passwords:
    build: { context: ., dockerfile: server/Dockerfile, target: client }
    environment:
      POSTGRES_PASSWORD:
    command:
      - sh
      - -ec
      - |
        random() { python -c 'import secrets; print(secrets.token_hex(24))'; }
        [ -s /keys/bucket ] || random > /keys/bucket
        [ -s /keys/postgres ] || random > /keys/postgres
        [ -z "$$POSTGRES_PASSWORD" ] || printf %s "$$POSTGRES_PASSWORD" > /keys/postgres
    volumes: ["passwords:/keys"]

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: veilvit
      POSTGRES_PASSWORD_FILE: /keys/postgres
    volumes: ["postgres-data:/var/lib/postgresql/data", "passwords:/keys:ro"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=veilvit]
      interval: 5s
    depends_on:
      passwords: { condition: service_completed_successfully }
    restart: unless-stopped

  bucket:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 port asks for a password, so the others stay on the container's loopback.
    entrypoint:
      - sh
      - -ec
      - |
        AWS_SECRET_ACCESS_KEY=$$(cat /keys/bucket)
        export AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID=veilvit
        exec weed server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 \
          -master.port=9333 -master.peers=none -master.telemetry=false \
          -master.volumeSizeLimitMB=1024 -volume.port=8080 -volume.max=0 -filer.port=8888 \
          -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
    volumes: ["bucket-data:/data", "passwords:/keys:ro"]
    healthcheck:
      test:
        - CMD-SHELL
        - |
          ask() { echo "$$1" | timeout 4 weed shell -master=127.0.0.1:9333 -filer=127.0.0.1:8888; }
          ask s3.bucket.list | grep -q veilvit || { ask 's3.bucket.create -name veilvit'; exit 1; }
      interval: 5s
      start_period: 120s
    depends_on:
      passwords: { condition: service_completed_successfully }
    restart: unless-stopped

volumes:
  passwords:
  postgres-data:
  bucket-data:
