# A cluster in one container, with its traces in Jaeger and its metrics in Prometheus and Grafana.
# From the repository's root:
#   export KVBATON_API_KEY=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml up --build
name: kvbaton

services:
  kvbaton:
    image: kvbaton:0.1.0
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command:
      - serve
      - ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      - --host=0.0.0.0
      - --set=allowed_hosts=kvbaton # the name by which Prometheus calls it, which counts if there is no key
    environment:
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4317
      OTEL_EXPORTER_OTLP_PROTOCOL: grpc
      # Passed on if they are set. The server refuses to start without one of the last two.
      HF_TOKEN:
      KVBATON_API_KEY:
      KVBATON_ALLOW_ANONYMOUS:
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
    volumes: ["cache:/cache"]
    init: true
    stop_grace_period: 1h # the most that its answers may take to finish; it exits as soon as they have
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 30m

  jaeger:
    image: cr.jaegertracing.io/jaegertracing/jaeger:2.15.0
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/kvbaton/files/rules.yaml:/etc/prometheus/rules.yaml:ro

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvbaton.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/kvbaton.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/kvbaton.yaml:ro
      - ../helm/kvbaton/files/dashboard.json:/etc/grafana/dashboards/kvbaton.json:ro

volumes:
  cache:
