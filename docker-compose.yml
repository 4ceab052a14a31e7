# The server:        docker compose up
# Its owner token:   docker compose exec server cat /data/owner-token
# All three parties: docker compose --profile demo up
name: veilvit

services:
  server:
    build: { context: ., dockerfile: server/Dockerfile, target: server }
    command:
      - sh
      - -c
      - |
        echo "Get the owner token with: docker compose exec server cat /data/owner-token"
        exec veilvit-server serve --host 0.0.0.0 --port 8420
    environment: # each is taken from yours, if it is set there
      VEILVIT_DATABASE_URL:
      VEILVIT_FILES_URL:
      VEILVIT_LOG_FORMAT:
      VEILVIT_PRECISION:
      VEILVIT_MODEL_MEMORY_MB:
      VEILVIT_QUEUE_MB:
      VEILVIT_QUEUE_SECONDS:
      VEILVIT_REQUESTS_PER_SECOND:
      VEILVIT_LARGEST_MODEL_MB:
      VEILVIT_OWNER_STORAGE_MB:
      VEILVIT_OWNER_MODELS:
      VEILVIT_KEPT_VERSIONS:
      VEILVIT_LEASE_SECONDS:
      VEILVIT_TURN_SECONDS:
      VEILVIT_CHECKPOINT_SECONDS:
      VEILVIT_ABANDON_HOURS:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
      AWS_REGION:
      AWS_ENDPOINT:
      AWS_ALLOW_HTTP:
    ports: ["127.0.0.1:8420:8420"]
    healthcheck:
      # It sends no secret, and the certificate is for another name than this.
      test:
        - CMD
        - python
        - -c
        - |
          import httpx, os
          scheme = "https" if os.environ.get("VEILVIT_TLS_CERT") else "http"
          url = f"{scheme}://127.0.0.1:8420/v2/health/ready"
          httpx.get(url, verify=False, trust_env=False).raise_for_status()
      interval: 10s
      timeout: 10s
      start_period: 120s
    volumes: ["server-data:/data"]
    shm_size: 2gb
    init: true
    restart: unless-stopped
    stop_grace_period: 40s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  owner:
    profiles: [demo]
    build: { context: ., dockerfile: server/Dockerfile, target: owner }
    depends_on:
      server: { condition: service_healthy }
    environment:
      VEILVIT_SERVER: http://server:8420
      VEILVIT_ALLOW_HTTP: "1" # the compose network does not leave this machine
    volumes:
      - server-data:/data:ro # for the owner token
      - owner-keys:/keys
      - checkpoints:/cache
      - handover:/handover
    command:
      - sh
      - -ec
      - |
        VEILVIT_TOKEN=$$(cat /data/owner-token)
        export VEILVIT_TOKEN
        rm -rf /keys/samples
        veilvit-owner samples /keys/samples
        rm -rf /handover/queries /handover/*.invite
        mkdir /handover/queries
        cp /keys/samples/test/*/*-00.png /handover/queries  # the rest overlap these, like a burst
        for scheme in mosaic paper; do
          veilvit-owner train /keys/samples --name demo-$$scheme --scheme $$scheme \
            --backbone vit_tiny_patch16_224 --epochs 3
          veilvit-owner evaluate demo-$$scheme /keys/samples
          veilvit-owner invite demo-$$scheme --out /handover/$$scheme.invite
        done

  client:
    profiles: [demo]
    build: { context: ., dockerfile: server/Dockerfile, target: client }
    depends_on:
      owner: { condition: service_completed_successfully }
    environment:
      VEILVIT_ALLOW_HTTP: "1"
    volumes: ["handover:/handover:ro"]
    command:
      - sh
      - -ec
      - |
        for scheme in mosaic paper; do
          echo "== $$scheme"
          veilvit-client predict --invite /handover/$$scheme.invite --top 1 /handover/queries
        done

volumes:
  server-data:
  owner-keys:
  checkpoints:
  handover:
