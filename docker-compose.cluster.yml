# PostgreSQL, an S3 bucket, two API replicas and two trainers. See docs/operating.md.
#   docker compose -f docker-compose.yml -f docker-compose.cluster.yml up
x-shared: &shared
  VEILVIT_DATABASE_URL: postgresql://veilvit@postgres/veilvit
  PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for PostgreSQL}
  VEILVIT_FILES_URL: ${VEILVIT_FILES_URL:?name a bucket, such as s3://my-bucket/veilvit}
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?give the bucket's key}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?give the bucket's secret}
  AWS_REGION: ${AWS_REGION:-us-east-1}
  AWS_ENDPOINT: # taken from your environment, for an S3 that is not Amazon's

services:
  server:
    command: [veilvit-server, serve, --host, 0.0.0.0, --port, "8420", --no-trainer]
    environment: *shared
    ports: !override ["127.0.0.1:8420-8421:8420"]
    deploy: { replicas: 2 }
    depends_on:
      postgres: { condition: service_healthy }

  trainer:
    build: { context: ., dockerfile: server/Dockerfile, target: server }
    command: [veilvit-server, worker]
    environment: *shared
    healthcheck: { disable: true }
    deploy: { replicas: 2 }
    depends_on:
      postgres: { condition: service_healthy }
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: veilvit
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for PostgreSQL}
    volumes: ["postgres-data:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=veilvit]
      interval: 5s
    restart: unless-stopped

volumes:
  postgres-data:
