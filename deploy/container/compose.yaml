# SLOTSTREAM_API_KEYS=KEY docker compose -f deploy/container/compose.yaml up cpu    # or cuda
name: slotstream

x-server: &server
  environment:
    SLOTSTREAM_API_KEYS: ${SLOTSTREAM_API_KEYS:?set it to the key that clients will send}
    SLOTSTREAM_ADMIN_KEY: ${SLOTSTREAM_ADMIN_KEY:-}
    SLOTSTREAM_MODELS: ${SLOTSTREAM_MODELS:-}
  ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
  # Large uploads are spooled to /tmp, so that is a volume and not memory.
  volumes: ["models:/var/lib/slotstream", "/tmp"]
  read_only: true
  cap_drop: [ALL]
  init: true
  stop_grace_period: 40s # longer than drain_timeout
  restart: unless-stopped

services:
  cpu:
    <<: *server
    image: slotstream
    pull_policy: build
    build: { context: ../.., dockerfile: deploy/container/Dockerfile }
  cuda:
    <<: *server
    profiles: [cuda]
    image: slotstream:cuda
    pull_policy: build
    build: { context: ../.., dockerfile: deploy/container/Dockerfile, args: { DEVICE: cuda } }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

volumes:
  models:
