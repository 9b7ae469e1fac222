# promtool test rules gpud-alerts.test.yml
# Each fault fires its own alert and no other, and what merely looks like it fires none. A value stands for a minute.
rule_files: [gpud-alerts.yml]

tests:
  - name: GpudControllerDown
    interval: 1m
    input_series:
      - {series: 'up{job="gpud-controller"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudControllerDown"}', value: 1}]

  - name: GpudNoLeader
    interval: 1m
    input_series:
      - {series: 'gpud_controller_leader{instance="a"}', values: 0x40}
      - {series: 'gpud_controller_leader{instance="b"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudNoLeader"}', value: 1}]

  - name: GpudEtcdDown
    interval: 1m
    input_series:
      - {series: 'gpud_controller_leader{instance="a"}', values: 1x40}
      - {series: 'gpud_controller_leader{instance="b"}', values: 0x40}
      - {series: 'gpud_etcd_up{instance="a"}', values: 1x40}
      - {series: 'gpud_etcd_up{instance="b"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudEtcdDown"}', value: 1}]

  - name: GpudWorkerNotScraped
    interval: 1m
    input_series:
      - {series: 'up{job="gpud-workers"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudWorkerNotScraped"}', value: 1}]

  - name: GpudWorkerLost
    interval: 1m
    input_series:
      - {series: 'gpud_worker_status{worker_name="w", state="not_ready"}', values: 1x28 stale}
      - {series: 'gpud_worker_status{worker_name="w", state="unreachable"}', values: _x29 1x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudWorkerLost"}', value: 1}]

  - name: GpudMassSilence
    interval: 1m
    input_series:
      - {series: 'gpud_mass_silence', values: 1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudMassSilence"}', value: 1}]

  - name: GpudModelDown
    interval: 1m
    input_series:
      - {series: 'gpud_model_status{model_name="m", state="error"}', values: 1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudModelDown"}', value: 1}]

  - name: GpudModelDegraded
    interval: 1m
    input_series:
      - {series: 'gpud_model_status{model_name="m", state="degraded"}', values: 1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudModelDegraded"}', value: 1}]

  - name: GpudExpertsWithoutLiveCopy
    interval: 1m
    input_series:
      - {series: 'gpud_model_experts_without_live_copy{model_id="1"}', values: 0x20 7x20}
      - {series: 'gpud_model_status{model_id="1", state="ready"}', values: 1x20 stale}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudExpertsWithoutLiveCopy"}', value: 1}]

  - name: GpudExpertLoadsFailing
    interval: 1m
    input_series:
      - {series: 'gpud_worker_experts{worker_name="w", state="failed"}', values: 3x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudExpertLoadsFailing"}', value: 1}]

  - name: GpudInstanceRestarting
    interval: 1m
    input_series:
      - {series: 'gpud_model_instance_restarts_total', values: 0x10 1x5 2x5 3x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudInstanceRestarting"}', value: 1}]

  - name: GpudRequestsFailing
    interval: 1m
    input_series:
      - {series: 'gpud_request_failures_total{model_name="m"}', values: 0+10x40}
      - {series: 'gpud_requests_total{model_name="m"}', values: 0+100x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudRequestsFailing"}', value: 1}]

  - name: GpudRequestsRefused
    interval: 1m
    input_series:
      - {series: 'gpud_http_responses_total{method="POST", route="/v1/completions", code="429"}', values: 0+10x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudRequestsRefused"}', value: 1}]

  - name: GpudQueueBacklog
    interval: 1m
    input_series:
      - {series: 'gpud_queue_length', values: 4x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudQueueBacklog"}', value: 1}]

  - name: GpudCoordinatorDown
    interval: 1m
    input_series:
      - {series: 'gpud_coordinator_up', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudCoordinatorDown"}', value: 1}]

  - name: GpudCoordinatorBehind
    interval: 1m
    input_series:
      - {series: 'gpud_coordinator_queue_age_seconds', values: 0+60x40}
      - {series: 'gpud_coordinator_up', values: 1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudCoordinatorBehind"}', value: 1}]

  - name: GpudDatabaseWritesFailing
    interval: 1m
    input_series:
      - {series: 'gpud_database_write_failures_total', values: 0x28 1x12}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudDatabaseWritesFailing"}', value: 1}]

  - name: GpudLoopFailing
    interval: 1m
    input_series:
      - {series: 'gpud_loop_errors_total', values: 0+1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudLoopFailing"}', value: 1}]

  - name: GpudLoopStalled
    interval: 1m
    input_series:
      - {series: 'gpud_loop_stalled', values: 1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudLoopStalled"}', value: 1}]

  - name: GpudFleetMetricsStale
    interval: 1m
    input_series:
      - {series: 'gpud_metrics_cache_age_seconds', values: 0+60x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudFleetMetricsStale"}', value: 1}]

  - name: GpudDeviceFailed
    interval: 1m
    input_series:
      - {series: 'gpud_gpu_up', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudDeviceFailed"}', value: 1}]

  - name: GpudGpuHot
    interval: 1m
    input_series:
      - {series: 'gpud_gpu_temperature_celsius', values: 91x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="GpudGpuHot"}', value: 1}]

  - name: nothing is wrong
    interval: 1m
    input_series:
      - {series: 'up{job="gpud-controller"}', values: 1x27 0 0 1x10}
      - {series: 'up{job="gpud-workers"}', values: 1x27 0x12}
      - {series: 'gpud_worker_status{worker_name="w", state="maintenance"}', values: 1x40}
      - {series: 'gpud_mass_silence', values: 0x40}
      - {series: 'gpud_model_status{model_name="m", state="stopped"}', values: 1x40}
      - {series: 'gpud_model_status{model_name="m", state="degraded"}', values: _x20 1x20}
      - {series: 'gpud_model_experts_without_live_copy{model_id="2"}', values: 64x40}
      - {series: 'gpud_model_status{model_id="2", state="loading"}', values: 1x40}
      - {series: 'gpud_worker_experts{worker_name="w", state="loading"}', values: 3x40}
      - {series: 'gpud_model_instance_restarts_total', values: 8x20 9x20}
      - {series: 'gpud_request_failures_total{model_name="m"}', values: 0+1x40}
      - {series: 'gpud_requests_total{model_name="m"}', values: 0+100x40}
      - {series: 'gpud_http_responses_total{method="POST", route="/v1/completions", code="400"}', values: 0+10x40}
      - {series: 'gpud_queue_length', values: 4x20 0 4x20}
      - {series: 'gpud_coordinator_up', values: 1x40}
      - {series: 'gpud_coordinator_queue_age_seconds', values: 1x40}
      - {series: 'gpud_database_write_failures_total', values: 0 1x40}
      - {series: 'gpud_loop_errors_total', values: 0x27 1x13}
      - {series: 'gpud_loop_stalled', values: 0x40}
      - {series: 'gpud_metrics_cache_age_seconds', values: 3x40}
      - {series: 'gpud_gpu_up', values: 0 1x40}
      - {series: 'gpud_device_failed', values: 0x40}
      - {series: 'gpud_gpu_temperature_celsius', values: 80x40}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: []}
