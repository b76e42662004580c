groups:
  - name: poolkeeper
    rules:
      - alert: PoolkeeperDemandUnmet
        # Against applied demand, since a pool in Observe mode has demand that nobody asked the backend for.
        expr: |
          poolkeeper_pool_supply_cores < 0.9 * poolkeeper_pool_applied_demand_cores
          and poolkeeper_pool_supply_cores < poolkeeper_pool_demand_cores
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.namespace }}/{{ $labels.pool }} is not getting the cores that it asked for.
          description: >-
            Read its conditions with `kubectl describe epool -n {{ $labels.namespace }} {{ $labels.pool }}`.
            If spot is short, set spot.fallback, or choose another machine type or region.
            For pods, add nodes, or lower maxNodes to what the cluster has.

      - alert: PoolkeeperPreemptedNodesAccumulating
        # A share, since a large pool nearly always has a few.
        expr: |
          sum by (namespace, pool) (poolkeeper_pool_nodes{state="preempted"})
          / sum by (namespace, pool) (poolkeeper_pool_nodes) > 0.25
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the nodes of pool {{ $labels.namespace }}/{{ $labels.pool }}
            are preempted.
          description: >-
            They do no work, and may hold quota. Check that scaling.mode is Active and the pool is Ready.
            If replacements are preempted too, set spot.fallback. If quota is tight, set spot.preempted to Shed.

      - alert: PoolkeeperFormulaFailing
        expr: poolkeeper_pool_condition{condition="FormulaFailing"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Azure can't evaluate the formula of pool {{ $labels.namespace }}/{{ $labels.pool }}.
          description: >-
            The pool keeps its size, and its cost. Read Azure's error in status.azure.evaluation, and mend
            scaling.formula with `poolkeeper formula check`, or remove it to use the generated one.

      - alert: PoolkeeperQuotaBlocked
        expr: poolkeeper_pool_condition{condition="QuotaBlocked"} == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: A quota holds back pool {{ $labels.namespace }}/{{ $labels.pool }}.
          description: >-
            `kubectl describe epool -n {{ $labels.namespace }} {{ $labels.pool }}` names the quota.
            Have it raised, or lower maxNodes to what it allows.

      - alert: PoolkeeperPodsStuck
        expr: |
          poolkeeper_pool_condition{condition=~"UnrunnableTasks|NodesUnhealthy"} == 1
          and on (namespace, pool) poolkeeper_pool_pods
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Pods of pool {{ $labels.namespace }}/{{ $labels.pool }} can't start, or are on a lost node.
          description: >-
            The condition {{ $labels.condition }} in `kubectl describe epool -n {{ $labels.namespace }}
            {{ $labels.pool }}` names the job, the cause and what to change.

      - alert: PoolkeeperPoolNotReady
        # A deleted pool may wait hours for its jobs. The reason is left out, so that a new one doesn't restart the wait.
        expr: max by (namespace, pool) (poolkeeper_pool_not_ready{reason!~"Deleting|WaitingForJobs"}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.namespace }}/{{ $labels.pool }} is not Ready.
          description: >-
            Its jobs wait, and its nodes may still be billed. The condition Ready in
            `kubectl describe epool -n {{ $labels.namespace }} {{ $labels.pool }}` says what to change.

      - alert: PoolkeeperCleanupBlocked
        expr: poolkeeper_cleanup_blocked > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            A deleted {{ $labels.kind }} can't be cleaned up, in pool {{ $labels.namespace }}/{{ $labels.pool }}.
          description: >-
            What it has in the cloud may still run and be billed. The condition CleanupBlocked in
            `kubectl describe {{ $labels.kind }} -n {{ $labels.namespace }}` says what to mend.

      - alert: PoolkeeperJobsDegraded
        expr: poolkeeper_pool_condition{condition="Degraded"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Calls for some jobs of pool {{ $labels.namespace }}/{{ $labels.pool }} keep failing.
          description: >-
            Their tasks may run unseen. The condition Degraded in
            `kubectl describe epool -n {{ $labels.namespace }} {{ $labels.pool }}` names the jobs, and theirs says why.

      - alert: PoolkeeperJobWaiting
        # These waits are meant, or end by themselves. BudgetReached is not among them, since it can last for weeks.
        expr: |
          poolkeeper_jobs_waiting{
            reason!~"MaxCoresReached|PoolFull|PoolBooting|PoolShort|SchedulingGated|Suspended|WaitingForUpstream"
          } > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value }} job(s) of pool {{ $labels.namespace }}/{{ $labels.pool }} wait with {{ $labels.reason }}.
          description: >-
            They are unlikely to go on by themselves. `kubectl get ajob -n {{ $labels.namespace }}` shows which,
            and `poolkeeper status` says what to change.

      - alert: PoolkeeperBudgetNearlySpent
        # A budget of 0 is a deliberate stop. Without the replica's labels, a new leader doesn't make a new alert.
        expr: max by (namespace, quota) (poolkeeper_quota_spent / (poolkeeper_quota_budget > 0)) >= 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            The jobs of quota {{ $labels.namespace }}/{{ $labels.quota }} have spent
            {{ $value | humanizePercentage }} of its budget.
          description: >-
            When it is spent, they wait with BudgetReached. `poolkeeper usage -n {{ $labels.namespace }}` shows who
            spent it. Suspend the jobs that can wait, or raise budget.amount with
            `kubectl edit batchquota -n {{ $labels.namespace }} {{ $labels.quota }}`.

      - alert: PoolkeeperDeadlineAtRisk
        expr: poolkeeper_jobs_deadline_at_risk > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A job in pool {{ $labels.namespace }}/{{ $labels.pool }} is or will be late.
          description: >-
            `kubectl describe ajob -n {{ $labels.namespace }}` shows which has DeadlineAtRisk. Raise maxNodes,
            spot.maxDedicatedNodes or the job's parallelism, or set spot.fallback to ForDeadlines.

      - alert: PoolkeeperOrphans
        # Three sweeps in a row, since a restore from backup looks like this for a moment.
        expr: poolkeeper_orphans > 0
        for: 25m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.account }} holds {{ $value }} object(s) of deleted pools or jobs of namespace
            {{ $labels.namespace }}.
          description: >-
            They may be billed, and nothing will end them. List them with `poolkeeper orphans -A`, and add --remove
            to delete them. If no pool of that account is left, give the manifest of one with -f.

      - alert: PoolkeeperOperatorDown
        expr: absent(poolkeeper_leader == 1)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No poolkeeper replica is leading, or Prometheus can't reach it.
          description: >-
            Clouds finish the tasks that they were given, and nothing more is submitted or retried.
            Check the operator's pods, their logs and their Lease, then Prometheus's targets.
