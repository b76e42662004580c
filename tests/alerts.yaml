# For `promtool test rules`. A sample is a minute.
rule_files: [../charts/poolkeeper/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a pool that stays unready, even as its reason changes
    interval: 1m
    input_series:
      - series: poolkeeper_pool_not_ready{namespace="lab", pool="broken", reason="CloudUnavailable"}
        values: 1x9 stale
      - series: poolkeeper_pool_not_ready{namespace="lab", pool="broken", reason="InvalidCredentials"}
        values: _x10 1x20 stale
      - series: poolkeeper_pool_not_ready{namespace="lab", pool="brief", reason="CloudUnavailable"}
        values: 1x10 stale
      - series: poolkeeper_pool_not_ready{namespace="lab", pool="draining", reason="WaitingForJobs"}
        values: 1x60
      - series: poolkeeper_pool_not_ready{namespace="lab", pool="going", reason="Deleting"}
        values: 1x60
    promql_expr_test:
      - {expr: &unready 'ALERTS{alertname="PoolkeeperPoolNotReady", alertstate="firing"}', eval_time: 14m}
      - expr: count by (namespace, pool) (ALERTS{alertname="PoolkeeperPoolNotReady", alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{namespace="lab", pool="broken"}', value: 1}]
      - {expr: *unready, eval_time: 35m}

  - name: a blocked clean-up of either kind
    interval: 1m
    input_series:
      - series: poolkeeper_cleanup_blocked{namespace="lab", pool="spot", kind="ArrayJob"}
        values: 2x20 stale
      - series: poolkeeper_cleanup_blocked{namespace="lab", pool="spot", kind="ElasticPool"}
        values: 1x20 stale
      - series: poolkeeper_cleanup_blocked{namespace="lab", pool="brief", kind="ArrayJob"}
        values: 1x5 stale
    promql_expr_test:
      - {expr: &blocked 'ALERTS{alertname="PoolkeeperCleanupBlocked", alertstate="firing"}', eval_time: 14m}
      - expr: count by (pool, kind) (ALERTS{alertname="PoolkeeperCleanupBlocked", alertstate="firing"})
        eval_time: 16m
        exp_samples:
          - {labels: '{pool="spot", kind="ArrayJob"}', value: 1}
          - {labels: '{pool="spot", kind="ElasticPool"}', value: 1}
      - {expr: *blocked, eval_time: 25m}

  - name: jobs whose calls keep failing
    interval: 1m
    input_series:
      - {series: 'poolkeeper_pool_condition{namespace="lab", pool="spot", condition="Degraded"}', values: 1x20 0x20}
      - {series: 'poolkeeper_pool_condition{namespace="lab", pool="brief", condition="Degraded"}', values: 1x5 0x35}
    promql_expr_test:
      - {expr: &degraded 'ALERTS{alertname="PoolkeeperJobsDegraded", alertstate="firing"}', eval_time: 14m}
      - expr: count by (pool) (ALERTS{alertname="PoolkeeperJobsDegraded", alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{pool="spot"}', value: 1}]
      - {expr: *degraded, eval_time: 25m}

  - name: jobs that wait for someone to act, and not those that wait their turn
    interval: 1m
    input_series:
      - {series: 'poolkeeper_jobs_waiting{namespace="lab", pool="typo", reason="PoolNotFound"}', values: 3x40 stale}
      - {series: 'poolkeeper_jobs_waiting{namespace="lab", pool="spot", reason="MaxCostReached"}', values: 1x40 stale}
      - {series: 'poolkeeper_jobs_waiting{namespace="lab", pool="spot", reason="InputNotFound"}', values: 1x5 stale}
      - {series: 'poolkeeper_jobs_waiting{namespace="lab", pool="spot", reason="PoolFull"}', values: 9x60}
      - {series: 'poolkeeper_jobs_waiting{namespace="lab", pool="spot", reason="PoolBooting"}', values: 1x60}
      - {series: 'poolkeeper_jobs_waiting{namespace="lab", pool="spot", reason="PoolShort"}', values: 1x60}
      - {series: 'poolkeeper_jobs_waiting{namespace="lab", pool="spot", reason="SchedulingGated"}', values: 1x60}
      - {series: 'poolkeeper_jobs_waiting{namespace="lab", pool="spot", reason="Suspended"}', values: 1x60}
      - {series: 'poolkeeper_jobs_waiting{namespace="lab", pool="spot", reason="WaitingForUpstream"}', values: 1x60}
    promql_expr_test:
      - {expr: &waiting 'ALERTS{alertname="PoolkeeperJobWaiting", alertstate="firing"}', eval_time: 29m}
      - expr: count by (pool, reason) (ALERTS{alertname="PoolkeeperJobWaiting", alertstate="firing"})
        eval_time: 31m
        exp_samples:
          - {labels: '{pool="typo", reason="PoolNotFound"}', value: 1}
          - {labels: '{pool="spot", reason="MaxCostReached"}', value: 1}
      - {expr: *waiting, eval_time: 45m}
