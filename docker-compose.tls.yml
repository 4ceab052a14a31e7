# Publishes the server to other machines, with the cert.pem and key.pem in ./tls. See docs/server.md.
#   docker compose -f docker-compose.yml -f docker-compose.tls.yml up
services:
  server:
    environment:
      VEILVIT_TLS_CERT: /tls/cert.pem
      VEILVIT_TLS_KEY: /tls/key.pem
    volumes: ["./tls:/tls:ro"]
    ports: !override ["${VEILVIT_PORTS:-8420}:8420"]
