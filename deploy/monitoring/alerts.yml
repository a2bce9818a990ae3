# Alert rules for Prometheus, whose job for the admin ports must be named windrow.
# To check them: promtool test rules alerts.test.yml
groups:
  - name: windrow
    rules:
      - alert: WindrowDown
        expr: up{job="windrow"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The admin port does not answer.
      - alert: WindrowNotReady
        expr: windrow_ready == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Recovery has not finished, or has failed.
      - alert: WindrowDeviceOutOfService
        expr: windrow_devices{state!="serving"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A drive has failed, is missing or is disconnected.
      - alert: WindrowDriveWarning
        expr: windrow_drive_warnings > 0 or windrow_drive_used_percent >= 90
        labels: {severity: warning}
        annotations:
          summary: A drive reports a warning, or has used 90% of its rated life.
      - alert: WindrowDamage
        expr: increase(windrow_checksum_errors_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Records were damaged or unreadable.
      - alert: WindrowServerErrors
        expr: rate(windrow_errors_total{cause="server"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests fail because the store is full or a drive has failed.
      - alert: WindrowRejectsConnections
        expr: rate(windrow_rejected_connections_total[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Connections are refused at the limit of -c.
      - alert: WindrowNearConnectionLimit
        expr: windrow_connections > 0.9 * windrow_connections_limit
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 90% of -c is in use.
      - alert: WindrowSlowRequests
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(windrow_request_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 of requests is over 50 ms.
      - alert: WindrowSlowFlushes
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(windrow_device_flush_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 of the drives' flushes is over 100 ms.
      - alert: WindrowBusy
        expr: rate(windrow_cpu_seconds_total[5m]) > 0.9 * windrow_cores
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The cores are over 90% busy.
      - alert: WindrowCertificateExpires
        expr: windrow_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: The TLS certificate expires within 14 days.
      - alert: WindrowHidesItems
        expr: windrow_catch_up_hiding == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The node waits for a peer, and serves none of its older items.
      - alert: WindrowPeerOutOfContact
        expr: windrow_peers{state="out_of_contact"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A listed node is unreachable, so every change waits for a flush.
