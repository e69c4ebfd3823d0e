# Prometheus, scraping a service on this machine: prometheus --config.file=config/prometheus.yml

global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: batchwell
    static_configs:
      - targets: ["127.0.0.1:8470"]
    # If the service has a token:
    # authorization:
    #   credentials_file: batchwell-token
