global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  # Each replica directly: through HAProxy, one series would mix their counters.
  - job_name: offmap
    authorization: {credentials_file: /run/offmap-metrics-token}
    static_configs:
      - targets: ["replica-1:8470", "replica-2:8470"]
