# docker compose up                         serves the example photos, and trains on them
# DATA=/my/photos docker compose up         serves that folder; TARGET=/data/my.toml names a config in it
# docker compose --profile monitoring up    adds Prometheus and Grafana
#
# It needs Docker Compose 2.23.1 or later.
# Ports are published on loopback alone. Set BATCHWELL_TOKEN before you open one to other machines.

services:
  batchwell:
    build: .
    image: batchwell
    command: ["batchwell", "serve", "${TARGET:-/data}"]
    environment:
      BATCHWELL_TOKEN: ${BATCHWELL_TOKEN:-demo}
    init: true
    restart: on-failure:3
    ports: ["127.0.0.1:8470:8470"]
    volumes: ["${DATA:-./examples/data/photos}:/data:ro", "state:/state"]

  trainer:
    build: .
    command: ["python", "/examples/trainer.py", "http://batchwell:8470"]
    environment:
      BATCHWELL_TOKEN: ${BATCHWELL_TOKEN:-demo}
    healthcheck: { disable: true }
    volumes: ["./examples:/examples:ro"]
    depends_on:
      batchwell: { condition: service_healthy }

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v2.53.0
    command: ["--config.file=/etc/batchwell/prometheus.yml", "--storage.tsdb.path=/prometheus"]
    ports: ["127.0.0.1:9090:9090"]
    configs:
      - { source: scrape, target: /etc/batchwell/prometheus.yml }
      - { source: token, target: /etc/batchwell/token }
    volumes: ["./config/alerts.yml:/etc/batchwell/alerts.yml:ro", "metrics:/prometheus"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:11.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    configs:
      - { source: source, target: /etc/grafana/provisioning/datasources/batchwell.yml }
      - { source: dashboards, target: /etc/grafana/provisioning/dashboards/batchwell.yml }
    volumes: ["./config/grafana.json:/dashboards/batchwell.json:ro"]

configs:
  token:
    content: ${BATCHWELL_TOKEN:-demo}
  scrape:
    content: |
      global: { scrape_interval: 5s }
      rule_files: [alerts.yml]
      scrape_configs:
        - job_name: batchwell
          authorization: { credentials_file: token }
          static_configs: [{ targets: ["batchwell:8470"] }]
  source:
    content: |
      apiVersion: 1
      datasources: [{ name: Prometheus, type: prometheus, access: proxy, url: "http://prometheus:9090", isDefault: true }]
  dashboards:
    content: |
      apiVersion: 1
      providers: [{ name: batchwell, options: { path: /dashboards } }]

volumes:
  state:
  metrics:
