# Example rules for Prometheus. They take the server's scrape job to be named clsched.
groups:
  - name: clsched
    rules:
      - alert: ClschedDown
        expr: up{job="clsched"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: ClschedDeviceLost
        expr: clsched_device_up == 0
        labels: {severity: critical}
        annotations:
          summary: "Device {{ $labels.device }} of {{ $labels.instance }} is lost. Restart the server."
      - alert: ClschedJobsFail
        expr: sum by (instance) (rate(clsched_jobs_total{code="INTERNAL"}[10m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The driver or the disk of {{ $labels.instance }} fails jobs. Its log has the causes."
      - alert: ClschedMemoryFull
        expr: (clsched_device_memory_used_bytes - clsched_device_memory_cached_bytes) / clsched_device_memory_total_bytes > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Device {{ $labels.device }} of {{ $labels.instance }} is nearly full. `clsched top` shows who has it."
      - alert: ClschedUrgentJobsSlow
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(clsched_job_queued_seconds_bucket{priority="high"}[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Urgent jobs wait over 250 ms on {{ $labels.instance }}."
      - alert: ClschedJobOld
        expr: clsched_tenant_oldest_job_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} has a job of over an hour on {{ $labels.instance }}. `clsched jobs` shows what it waits for."
      - alert: ClschedTenantWaits
        expr: min_over_time(clsched_tenant_jobs[15m]) > 0 and clsched_tenant_oldest_job_seconds > 60 and rate(clsched_tenant_device_seconds_total[15m]) < 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} has jobs waiting on {{ $labels.instance }}, and gets little of its devices."
