# The cluster of `make kind-up`. One node is enough: tasks run in a cloud, or in the operator's pod.
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
name: poolkeeper
nodes:
  - role: control-plane
