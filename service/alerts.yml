# Example Prometheus alerts for a scrape job named "stagecache". See docs/dashboard.md.
# A full cache is no fault: data that nobody holds is evicted when room is needed.
groups:
  - name: stagecache
    rules:
      - alert: StagecacheDown
        expr: up{job="stagecache"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "stagecache on {{ $labels.instance }} does not answer"
          description: Running jobs keep their data, but new ones get none. Run `stagecache doctor`.

      - alert: StagecacheKeepsRestarting
        expr: changes(process_start_time_seconds{job="stagecache"}[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "stagecache on {{ $labels.instance }} keeps restarting"
          description: Read `journalctl -u stagecache`.

      - alert: StagecacheAlmostAllHeld
        expr: stagecache_held_bytes / stagecache_quota_bytes > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the cache on {{ $labels.instance }} is held"
          description: New datasets will not fit. `stagecache ls` shows the pins and leases.

      - alert: StagecacheOutOfSpace
        expr: increase(stagecache_staging_failures_total{code="no_space"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A dataset did not fit on {{ $labels.instance }}"
          description: Release or unpin data, or raise max_size.

      - alert: StagecacheStagingsFail
        # Not the codes that mean a mistake in one user's request.
        expr: >-
          increase(stagecache_staging_failures_total{
            code=~"access_denied|credentials_missing|source_unreachable|checksum_mismatch|internal"
          }[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Stagings on {{ $labels.instance }} fail with {{ $labels.code }}"
          description: The dashboard and `stagecache status` show each failure.

      - alert: StagecacheTransferStalled
        expr: >-
          stagecache_stagings{state="copying"} > 0
          and ignoring (state) rate(stagecache_fetched_bytes_total[5m]) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A staging on {{ $labels.instance }} fetches nothing"
          description: Run `stagecache doctor SOURCE`.

      - alert: StagecacheServesStaleData
        expr: increase(stagecache_stale_answers_total[30m]) > 0
        labels: {severity: info}
        annotations:
          summary: "Jobs on {{ $labels.instance }} got data that could not be checked at its source"
          description: A source is unreachable or throttled, so its last known version was served.

      - alert: StagecacheDataDamaged
        expr: stagecache_damaged_versions > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Staged files on {{ $labels.instance }} have changed on the disk"
          description: Run `stagecache verify --repair`, and find the job that writes to them.

      - alert: StagecacheMirrorFails
        expr: stagecache_failing_mirrors > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A mirror on {{ $labels.instance }} cannot be refreshed"
          description: "`stagecache mirror ls` shows why."

      - alert: StagecacheMirrorBehind
        # Keep this above the longest `every` of your mirrors.
        expr: stagecache_mirror_oldest_age_seconds > 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: "A mirror on {{ $labels.instance }} is {{ $value | humanizeDuration }} old"
          description: Its source may never stop changing. `stagecache mirror ls` shows its state.
