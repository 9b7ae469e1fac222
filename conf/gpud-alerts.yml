# Alert rules for gpud. Their tests: promtool test rules gpud-alerts.test.yml
groups:
  - name: gpud
    rules:
      - alert: GpudControllerDown
        expr: up{job="gpud-controller"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The controller at {{ $labels.instance }} cannot be scraped. Workers keep serving, but only a controller heals."

      - alert: GpudNoLeader
        expr: sum(gpud_controller_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No controller leads. Workers keep serving, but nothing heals."

      - alert: GpudEtcdDown
        expr: gpud_etcd_up == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The controller at {{ $labels.instance }} cannot use etcd, so it cannot lead."

      - alert: GpudWorkerNotScraped
        expr: up{job="gpud-workers"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The worker {{ $labels.instance }} cannot be scraped."

      - alert: GpudWorkerLost
        expr: max without (state) (gpud_worker_status{state=~"not_ready|unreachable"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker_name }} is lost. `gpud status` gives the cause."

      - alert: GpudMassSilence
        expr: gpud_mass_silence == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Most workers fell silent together. Check the controller's own network."

      - alert: GpudModelDown
        expr: max without (state) (gpud_model_status{state=~"pending|error"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.model_name }} does not serve. `gpud status` gives the cause."

      - alert: GpudModelDegraded
        expr: gpud_model_status{state="degraded"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Model {{ $labels.model_name }} has fewer copies or replicas than wanted."

      - alert: GpudExpertsWithoutLiveCopy
        expr: >-
          gpud_model_experts_without_live_copy > 0
          and on (model_id) max_over_time(gpud_model_status{state=~"ready|degraded"}[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} experts of {{ $labels.model_name }}, which served within the hour, have no live copy."

      - alert: GpudExpertLoadsFailing
        expr: gpud_worker_experts{state="failed"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} experts fail to load on {{ $labels.worker_name }}."

      - alert: GpudInstanceRestarting
        expr: increase(gpud_model_instance_restarts_total[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Instance {{ $labels.model_instance_name }} keeps restarting."

      - alert: GpudRequestsFailing
        expr: >-
          sum by (model_name) (rate(gpud_request_failures_total[5m]))
          / sum by (model_name) (rate(gpud_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model_name }} fail."

      - alert: GpudRequestsRefused
        expr: >-
          sum by (instance) (rate(gpud_http_responses_total{method="POST", route=~"/v1/.*", code=~"429|5.."}[5m]))
          / sum by (instance) (rate(gpud_http_responses_total{method="POST", route=~"/v1/.*"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answers {{ $value | humanizePercentage }} of its requests with 429 or 5xx."

      - alert: GpudQueueBacklog
        expr: gpud_queue_length > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests keep waiting for {{ $labels.model_instance_name }}. Add a replica or KV cache."

      - alert: GpudCoordinatorDown
        expr: gpud_coordinator_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Coordinator {{ $labels.coordinator }} does not answer."

      - alert: GpudCoordinatorBehind
        expr: gpud_coordinator_queue_age_seconds > 60 and gpud_coordinator_up == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Coordinator {{ $labels.coordinator }} answers, but does not take its events."

      - alert: GpudDatabaseWritesFailing
        expr: increase(gpud_database_write_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The controller cannot write its database. Check its disk."

      - alert: GpudLoopFailing
        expr: increase(gpud_loop_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.loop }} thread of {{ $labels.instance }} keeps failing. Its log gives the cause."

      - alert: GpudLoopStalled
        expr: gpud_loop_stalled == 1
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.loop }} thread of {{ $labels.instance }} has stalled."

      - alert: GpudFleetMetricsStale
        expr: gpud_metrics_cache_age_seconds > 30
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The fleet's metrics are {{ $value | humanizeDuration }} old."

      - alert: GpudDeviceFailed
        expr: gpud_device_failed == 1 or gpud_gpu_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.worker_name }} is unusable, or its driver does not answer."

      - alert: GpudGpuHot
        expr: gpud_gpu_temperature_celsius > 87
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.worker_name }} is at {{ $value }} °C."
