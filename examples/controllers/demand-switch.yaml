# COBalD's DemandSwitch: linear below a demand of 10, relative to supply from there, and linear again from 100.
apiVersion: poolkeeper.dev/v1alpha1
kind: ElasticPool
metadata:
  name: demand-switch
spec:
  local: {}
  node: {cpu: 1}
  # These rules see only how full the pool is, so an empty one would never grow.
  minNodes: 1
  maxNodes: 200
  scaling:
    interval: 2s
    stepwise:
      - fromSupply: 0
        rules:
          - when: demand >= 100
            demand: "utilisation < 0.5 ? demand - 7 * interval : allocation > 0.9 ? demand + 7 * interval : demand"
          - when: demand >= 10
            demand: "utilisation < 0.5 ? supply * 0.9 : allocation > 0.9 ? supply * 1.1 : supply"
          - {when: utilisation < 0.5, demand: demand - 2 * interval}
          - {when: allocation > 0.9, demand: demand + 2 * interval}
