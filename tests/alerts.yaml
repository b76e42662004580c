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
      - {series: 'poolkeeper_jobs_waiting{namespace="lab", pool="spot", reason="MaxCoresReached"}', values: 1x60}
      - {series: 'poolkeeper_jobs_waiting{namespace="lab", pool="spot", reason="BudgetReached"}', values: 1x40 stale}
      - {series: 'poolkeeper_jobs_waiting{namespace="lab", pool="spot", reason="InvalidQuota"}', values: 1x40 stale}
      - {series: 'poolkeeper_jobs_waiting{namespace="lab", pool="spot", reason="UsageUnreadable"}', values: 1x40 stale}
    promql_expr_test:
      - {expr: &waiting 'ALERTS{alertname="PoolkeeperJobWaiting", alertstate="firing"}', eval_time: 29m}
      - expr: count by (pool, reason) (ALERTS{alertname="PoolkeeperJobWaiting", alertstate="firing"})
        eval_time: 31m
        exp_samples:
          - {labels: '{pool="typo", reason="PoolNotFound"}', value: 1}
          - {labels: '{pool="spot", reason="MaxCostReached"}', value: 1}
          - {labels: '{pool="spot", reason="BudgetReached"}', value: 1}
          - {labels: '{pool="spot", reason="InvalidQuota"}', value: 1}
          - {labels: '{pool="spot", reason="UsageUnreadable"}', value: 1}
      - {expr: *waiting, eval_time: 45m}

  - name: a budget from 80 % until its month ends, and never one of 0
    interval: 1m
    input_series:
      - {series: 'poolkeeper_quota_spent{namespace="lab", quota="nearly"}', values: 3999x9 4000x19 0x10}
      - {series: 'poolkeeper_quota_budget{namespace="lab", quota="nearly"}', values: 5000x40}
      - {series: 'poolkeeper_quota_spent{namespace="lab", quota="raised"}', values: 120x40}
      - {series: 'poolkeeper_quota_budget{namespace="lab", quota="raised"}', values: 100x9 200x30}
      - {series: 'poolkeeper_quota_spent{namespace="lab", quota="stopped"}', values: 0x9 7x30}
      - {series: 'poolkeeper_quota_budget{namespace="lab", quota="stopped"}', values: 0x40}
      - {series: 'poolkeeper_quota_spent{namespace="lab", quota="no-budget"}', values: 9000x40}
    promql_expr_test:
      - {expr: &spent 'ALERTS{alertname="PoolkeeperBudgetNearlySpent", alertstate="firing"}', eval_time: 4m}
      - expr: &quotas count by (quota) (ALERTS{alertname="PoolkeeperBudgetNearlySpent", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{quota="raised"}', value: 1}]
      - {expr: *spent, eval_time: 14m}
      - {expr: *quotas, eval_time: 16m, exp_samples: [{labels: '{quota="nearly"}', value: 1}]}
      - {expr: *spent, eval_time: 31m}

  - name: a nearly spent budget stays one alert when another replica takes over
    interval: 1m
    input_series:
      - {series: 'poolkeeper_quota_spent{namespace="lab", quota="team", pod="a"}', values: 90x9 stale}
      - {series: 'poolkeeper_quota_budget{namespace="lab", quota="team", pod="a"}', values: 100x9 stale}
      - {series: 'poolkeeper_quota_spent{namespace="lab", quota="team", pod="b"}', values: _x10 90x10}
      - {series: 'poolkeeper_quota_budget{namespace="lab", quota="team", pod="b"}', values: _x10 100x10}
    promql_expr_test:
      - {expr: *quotas, eval_time: 11m, exp_samples: [{labels: '{quota="team"}', value: 1}]}
