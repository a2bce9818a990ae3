# Each alert fires for the instance "bad", and not for "good".
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="bad",job="windrow"}', values: 0x60}
      - {series: 'up{instance="good",job="windrow"}', values: 1x60}
    alert_rule_test:
      - alertname: WindrowDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, job: windrow}
            exp_annotations:
              summary: The admin port does not answer.
  - interval: 1m
    input_series:
      - {series: 'windrow_ready{instance="bad"}', values: 0x60}
      - {series: 'windrow_ready{instance="good"}', values: 0x5 1x55}
    alert_rule_test:
      - alertname: WindrowNotReady
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: Recovery has not finished, or has failed.
  - interval: 1m
    input_series:
      - {series: 'windrow_devices{instance="bad",state="failed"}', values: 1x60}
      - {series: 'windrow_devices{instance="good",state="failed"}', values: 0x60}
      - {series: 'windrow_devices{instance="good",state="serving"}', values: 2x60}
    alert_rule_test:
      - alertname: WindrowDeviceOutOfService
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, state: failed}
            exp_annotations:
              summary: A drive has failed, is missing or is disconnected.
  - interval: 1m
    input_series:
      - {series: 'windrow_drive_used_percent{instance="bad"}', values: 95x60}
      - {series: 'windrow_drive_warnings{instance="bad"}', values: 0x60}
      - {series: 'windrow_drive_used_percent{instance="good"}', values: 50x60}
      - {series: 'windrow_drive_warnings{instance="good"}', values: 0x60}
    alert_rule_test:
      - alertname: WindrowDriveWarning
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: A drive reports a warning, or has used 90% of its rated life.
  - interval: 1m
    input_series:
      - {series: 'windrow_checksum_errors_total{instance="bad"}', values: 0x20 1x40}
      - {series: 'windrow_checksum_errors_total{instance="good"}', values: 3x60}
    alert_rule_test:
      - alertname: WindrowDamage
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Records were damaged or unreadable.
  - interval: 1m
    input_series:
      - {series: 'windrow_errors_total{instance="bad",cause="server"}', values: 0+5x60}
      - {series: 'windrow_errors_total{instance="good",cause="server"}', values: 0x60}
      - {series: 'windrow_errors_total{instance="good",cause="request"}', values: 0+5x60}
    alert_rule_test:
      - alertname: WindrowServerErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, cause: server}
            exp_annotations:
              summary: Requests fail because the store is full or a drive has failed.
  - interval: 1m
    input_series:
      - {series: 'windrow_rejected_connections_total{instance="bad"}', values: 0+5x60}
      - {series: 'windrow_rejected_connections_total{instance="good"}', values: 7x60}
    alert_rule_test:
      - alertname: WindrowRejectsConnections
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: Connections are refused at the limit of -c.
  - interval: 1m
    input_series:
      - {series: 'windrow_connections{instance="bad"}', values: 950x60}
      - {series: 'windrow_connections_limit{instance="bad"}', values: 1000x60}
      - {series: 'windrow_connections{instance="good"}', values: 500x60}
      - {series: 'windrow_connections_limit{instance="good"}', values: 1000x60}
    alert_rule_test:
      - alertname: WindrowNearConnectionLimit
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Over 90% of -c is in use.
  - interval: 1m
    input_series:
      - {series: 'windrow_request_seconds_bucket{instance="bad",le="0.01"}', values: 0+0x60}
      - {series: 'windrow_request_seconds_bucket{instance="bad",le="1"}', values: 0+100x60}
      - {series: 'windrow_request_seconds_bucket{instance="bad",le="+Inf"}', values: 0+100x60}
      - {series: 'windrow_request_seconds_bucket{instance="good",le="0.01"}', values: 0+100x60}
      - {series: 'windrow_request_seconds_bucket{instance="good",le="1"}', values: 0+100x60}
      - {series: 'windrow_request_seconds_bucket{instance="good",le="+Inf"}', values: 0+100x60}
    alert_rule_test:
      - alertname: WindrowSlowRequests
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The p99 of requests is over 50 ms.
  - interval: 1m
    input_series:
      - {series: 'windrow_device_flush_seconds_bucket{instance="bad",le="0.01"}', values: 0+0x60}
      - {series: 'windrow_device_flush_seconds_bucket{instance="bad",le="1"}', values: 0+100x60}
      - {series: 'windrow_device_flush_seconds_bucket{instance="bad",le="+Inf"}', values: 0+100x60}
      - {series: 'windrow_device_flush_seconds_bucket{instance="good",le="0.01"}', values: 0+100x60}
      - {series: 'windrow_device_flush_seconds_bucket{instance="good",le="1"}', values: 0+100x60}
      - {series: 'windrow_device_flush_seconds_bucket{instance="good",le="+Inf"}', values: 0+100x60}
    alert_rule_test:
      - alertname: WindrowSlowFlushes
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The p99 of the drives' flushes is over 100 ms.
  - interval: 1m
    input_series:
      - {series: 'windrow_cpu_seconds_total{instance="bad"}', values: 0+118x60}
      - {series: 'windrow_cores{instance="bad"}', values: 2x60}
      - {series: 'windrow_cpu_seconds_total{instance="good"}', values: 0+60x60}
      - {series: 'windrow_cores{instance="good"}', values: 2x60}
    alert_rule_test:
      - alertname: WindrowBusy
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The cores are over 90% busy.
  - interval: 1m
    input_series:
      - {series: 'windrow_certificate_expiry_timestamp_seconds{instance="bad"}', values: 86400x60}
      - {series: 'windrow_certificate_expiry_timestamp_seconds{instance="good"}', values: 9000000x60}
    alert_rule_test:
      - alertname: WindrowCertificateExpires
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The TLS certificate expires within 14 days.
  - interval: 1m
    input_series:
      - {series: 'windrow_catch_up_hiding{instance="bad"}', values: 1x60}
      - {series: 'windrow_catch_up_hiding{instance="good"}', values: 0x28 1x2 0x30}
    alert_rule_test:
      - alertname: WindrowHidesItems
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: The node waits for a peer, and serves none of its older items.
  - interval: 1m
    input_series:
      - {series: 'windrow_peers{instance="bad",state="out_of_contact"}', values: 1x60}
      - {series: 'windrow_peers{instance="good",state="out_of_contact"}', values: 0x60}
      - {series: 'windrow_peers{instance="good",state="in_contact"}', values: 2x60}
    alert_rule_test:
      - alertname: WindrowPeerOutOfContact
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, state: out_of_contact}
            exp_annotations:
              summary: A listed node is unreachable, so every change waits for a flush.
