route:
  receiver: tickets
  # Whatever one incident sets off arrives as one notification.
  group_by: [severity]
  group_wait: 5s
  group_interval: 1m
  repeat_interval: 4h
  routes:
    - matchers: [severity="page"]
      receiver: pager

inhibit_rules:
  - source_matchers: [alertname="OffmapServiceDown"]
    target_matchers: [alertname="OffmapReplicaDown"]

# alertmanager.sh fills in the address. Add pagerduty_configs, slack_configs or the like as you need them.
receivers:
  - name: pager
    webhook_configs: [{url: "http://your-webhook.invalid"}]
  - name: tickets
    webhook_configs: [{url: "http://your-webhook.invalid"}]
