global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [rules.yaml]

scrape_configs:
  # Under `kvbaton serve`, the router reports for every process.
  - job_name: kvbaton
    static_configs:
      - targets: ["kvbaton:8000"]
