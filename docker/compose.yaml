# docker compose -f docker/compose.yaml up nvidia   (or cpu)
# The port is published on this host's loopback only, which is what makes --insecure acceptable. Other containers on the
# project's network can reach it too. To serve other hosts, see docs/operations.md.
x-server: &server
  environment:
    CLSCHED_INSECURE: "true"
  ports: ["127.0.0.1:50051:50051"]
  read_only: true
  volumes: ["cache:/cache"]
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

volumes:
  cache:
