# docker compose -f docker/compose.yaml up nvidia   (or cpu; add web for the page, as docs/web.md describes)
# The ports are published on this host's loopback only, which is what makes --insecure acceptable. Other containers on the
# project's network can reach them too. To serve other hosts, see docs/operations.md.
x-server: &server
  environment:
    CLSCHED_INSECURE: "true"
    CLSCHED_DIRECT: 0.0.0.0:50053
    CLSCHED_STATE_DIR: /state
  ports: ["127.0.0.1:50051:50051", "127.0.0.1:50053:50053"]
  networks:
    default: {aliases: [clsched]}
  read_only: true
  volumes: ["cache:/cache", "state:/state"]
  cap_drop: [ALL]
  stop_grace_period: 35s
  restart: unless-stopped

services:
  nvidia:
    <<: *server
    profiles: [nvidia]
    build: {context: .., dockerfile: docker/Dockerfile, target: nvidia}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu, compute, utility]}]
  cpu:
    <<: *server
    profiles: [cpu]
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
  web:
    profiles: [web]
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: [web, --server=clsched:50051, --insecure, --hide-secret]
    environment: [CLSCHED_WEB_SECRET]
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8080), 3)"]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped # It exits if the server is not up yet.

volumes:
  cache:
  state:
