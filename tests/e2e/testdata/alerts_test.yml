# For `promtool test rules`: each alert fires for the rank that is ill, and none for the healthy one.
rule_files: [../../../build/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'hetlink_oldest_call_seconds{instance="ill"}', values: 0+60x10}
      - {series: 'hetlink_oldest_call_seconds{instance="well"}', values: 2x10}
      - {series: 'hetlink_lost_peers_total{instance="ill"}', values: 0x7 1x2}
      - {series: 'hetlink_lost_peers_total{instance="well"}', values: 0x10}
      - {series: 'hetlink_failovers_total{instance="ill"}', values: 0x7 1x2}
      - {series: 'hetlink_failovers_total{instance="well"}', values: 1x10}
      - {series: 'hetlink_reconnects_total{instance="ill"}', values: 0+5x10}
      - {series: 'hetlink_reconnects_total{instance="well"}', values: 0+1x10}
      - {series: 'hetlink_fallbacks_total{instance="ill",reason="no_ipc"}', values: 1x10}
      - {series: 'hetlink_fallbacks_total{instance="well",reason="peer_not_local"}', values: 8x10}
      - {series: 'hetlink_refused_handshakes_total{instance="ill"}', values: 0+50x10}
      - {series: 'hetlink_refused_handshakes_total{instance="well"}', values: 0+2x10}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="ill"}', value: 6}]
