# The same on a GPU: docker compose -f docker/compose.yaml -f docker/compose.cuda.yaml up --build
services:
  kvbaton:
    image: kvbaton:0.1.0-cuda
    build:
      dockerfile: docker/Dockerfile.cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
