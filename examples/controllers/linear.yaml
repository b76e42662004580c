# COBalD's LinearController, with low_utilisation 0.5, high_allocation 0.9 and rate 2.
apiVersion: poolkeeper.dev/v1alpha1
kind: ElasticPool
metadata:
  name: linear
spec:
  local: {}
  node: {cpu: 1}
  # These rules see only how full the pool is, so an empty one would never grow.
  minNodes: 1
  maxNodes: 200
  scaling:
    interval: 1s
    stepwise:
      - fromSupply: 0
        rules:
          - {when: utilisation < 0.5, demand: demand - 2 * interval}
          - {when: allocation > 0.9, demand: demand + 2 * interval}
