# Prometheus for gpud. docs/metrics.md has the steps: set the controller's address in its three places below, and
# replace gpud-scrape.token with scrape.token from the controller's data folder. Paths are relative to this file.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - gpud-alerts.yml

scrape_configs:
  - job_name: gpud-controller
    authorization: &token
      type: Bearer  # in service discovery, Prometheus 2.42 does not fill this in
      credentials_file: gpud-scrape.token
    params:
      part: [controller]  # its own worker is found below, like any other
    static_configs:
      - targets: ["127.0.0.1:8620"]

  - job_name: gpud-workers
    authorization: *token
    http_sd_configs:
      - url: http://127.0.0.1:8620/metrics/targets
        authorization: *token
        refresh_interval: 15s
      - url: http://127.0.0.1:8620/metrics/proxy-targets
        authorization: *token
        refresh_interval: 15s
