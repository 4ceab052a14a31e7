# A gateway for phones and programs. Run it on the trusted side, never beside the server.
# ./gateway holds `invitation`, cert.pem and key.pem. See docs/gateway.md.
#   VEILVIT_GATEWAY_TOKEN=... docker compose -f docker-compose.gateway.yml up
name: veilvit-gateway

services:
  gateway:
    build: { context: ., dockerfile: server/Dockerfile, target: client }
    command:
      - veilvit-client
      - serve
      - --invite=/gateway/invitation
      - --host=0.0.0.0
      - --port=8430
      - --tls-cert=/gateway/cert.pem
      - --tls-key=/gateway/key.pem
    environment:
      VEILVIT_GATEWAY_TOKEN: "${VEILVIT_GATEWAY_TOKEN:?make one with openssl rand -hex 24}"
      VEILVIT_HOME: /keys
    ports: ["8430:8430"]
    volumes: ["./gateway:/gateway:ro", "recent-scenes:/keys"]
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  recent-scenes:
