# Gives the cluster's trainers a GPU, and leaves the replicas on processors. Name it last:
#   docker compose -f docker-compose.yml -f docker-compose.cluster.yml -f docker-compose.cluster-gpu.yml up
services:
  trainer:
    extends: { file: docker-compose.gpu.yml, service: server }
