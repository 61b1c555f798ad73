# Prometheus alert rules for jobs that set HETLINK_METRICS. Add this file to rule_files.
groups:
  - name: hetlink
    rules:
      - alert: HetlinkCallStuck
        expr: hetlink_oldest_call_seconds > 300
        labels: {severity: critical}
        annotations:
          summary: "A call on {{ $labels.instance }} has not ended for five minutes"
          description: "Run `hetlink status` on that host. It names the rank that is awaited."
      - alert: HetlinkPeerLost
        expr: increase(hetlink_lost_peers_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost a peer"
          description: "The job's standard error names the rank and the cause."
      - alert: HetlinkFailover
        expr: increase(hetlink_failovers_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A path of {{ $labels.instance }} on {{ $labels.lane }} stopped answering"
          description: "The job goes on over its other paths, if it has any. Its log names the address: check that cable and port."
      - alert: HetlinkConnectionsBreaking
        expr: increase(hetlink_reconnects_total[10m]) > 20
        labels: {severity: warning}
        annotations:
          summary: "The connections of {{ $labels.instance }} keep breaking"
          description: "No data is lost, but time is. Look for a firewall or a NAT that resets connections."
      # Fallbacks mostly happen before the first scrape, so an increase would miss them. A peer on another host is no fault.
      - alert: HetlinkFallback
        expr: hetlink_fallbacks_total{reason!~"peer_not_local|fewer_streams"} > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} runs on a slower path: {{ $labels.reason }}"
          description: "Run `hetlink doctor` on that host."
      - alert: HetlinkStrangers
        expr: increase(hetlink_refused_handshakes_total[5m]) > 100
        labels: {severity: warning}
        annotations:
          summary: "Something without the job's secret keeps connecting to {{ $labels.instance }}"
          description: "It is refused. Narrow HETLINK_IFNAME, or close HETLINK_PORTS to others."
