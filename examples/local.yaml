# Processes beside the operator. The rules step by one core, and still move a pool of two-core nodes.
apiVersion: poolkeeper.dev/v1alpha1
kind: ElasticPool
metadata:
  name: workstation
spec:
  local: {}
  node: {cpu: 2, memory: 1Gi}
  maxNodes: 3
  scaling:
    interval: 2s
    stepwise:
      - fromSupply: 0
        rules:
          - {when: queuedCores > 0, demand: 1}
      - fromSupply: 1
        rules:
          - {when: utilisation < 0.45 && queuedCores == 0, demand: supply - 1}
          - {when: allocation > 0.9, demand: supply + 1}
---
apiVersion: poolkeeper.dev/v1alpha1
kind: ArrayJob
metadata:
  name: checksum
spec:
  pool: workstation
  count: 40
  command: [sh, -c, 'echo "$TASK_INDEX" | cksum; sleep 1']
  resources: {cpu: 1, memory: 512Mi}
