image:
  # No image is published: build the Dockerfile, and push it where the cluster can pull from.
  repository: poolkeeper
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# One leads and the others stand by. Local pools allow only one.
replicas: 1

# Serve only these namespaces, and hold rights to Secrets and ConfigMaps only there. They must exist. Default: all.
namespaces: []

# The operator marks its cloud objects with the uid of the ElasticPool CRD, and gets a ClusterRole to read that.
# To do without the role, give the uid here.
installation: ""

kubernetesPools:
  # Their tasks run as pods, so the operator gets rights to pods. Whoever may create jobs can then run plain pods.
  enabled: false
  # Allow them, and hold those rights, only in these namespaces. Default: all that are served.
  namespaces: []
  # An image with a shell, with which `poolkeeper cp` reaches a claim. Default: the operator's.
  copyImage: ""

localPools:
  # Their tasks run in the operator's container, with its credentials. That is admin access.
  enabled: false
  # Allow them only in these namespaces. Default: all that are served.
  namespaces: []

# Results and output of local tasks. Without a volume they go with the pod.
persistence:
  enabled: false
  size: 10Gi
  storageClass: ""
  existingClaim: ""

# A GA4GH TES server for workflow engines. Whoever has its token can run anything in its pools.
tes:
  enabled: false
  # Where the server and its jobs are. Default: the release's namespace.
  namespace: ""
  # ElasticPools of that namespace, with one storage.
  pools: []
  # A Secret of that namespace, with the token under the key `token`.
  tokenSecret: ""
  # The Secrets that the server may read to open the pools' storage.
  storageSecrets: []
  # For kubernetes pools, in place of those: the claim that is their storage.
  storageClaim: ""
  # Let the server create a BatchQuota for a run that has a budget tag.
  budgets: false
  # The volume that holds the tasks.
  persistence: {size: 10Gi, storageClass: "", existingClaim: ""}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 512Mi}
  # More flags of `poolkeeper tes`, and more variables.
  extraArgs: []
  extraEnv: []

identity:
  azure:
    # The managed identity or application that the ServiceAccount is federated with.
    clientId: ""
    # Default: the cluster's tenant.
    tenantId: ""
  google:
    # Email of the IAM service account that the ServiceAccount acts as.
    serviceAccount: ""
  # Who may use these identities: NAMESPACE/azure/ACCOUNT.REGION or NAMESPACE/google/PROJECT.
  grants: []

log:
  # plain or json.
  format: json
  # debug, info, warning or error.
  level: info

metrics:
  port: 9464
  # These two need the Prometheus Operator. Its selectors may ask for labels.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

crds:
  # They are upgraded with the chart, and stay when it is uninstalled.
  install: true

rbac:
  # Let holders of the built-in view and edit roles read and write pools and jobs, and read quotas and usage.
  aggregate: true
  # With `namespaces`: a ClusterRole for pools, jobs and quotas. Without it, a served namespace that is deleted takes
  # the operator's Role with it, and stays Terminating until someone removes the finalizers.
  namespaceCleanup: true

admissionPolicy:
  # ValidatingAdmissionPolicies that hold the operator's writes to its own objects, keep jobs' owners true, and guard
  # the prices of pools in a namespace that has a budget.
  enabled: true
  # Users who restore backups. They may create jobs with any owner, and write pools under a budget. [] for nobody.
  mayNameAnyOwner:
    - system:serviceaccount:velero:velero
    - system:serviceaccount:velero:velero-server

serviceAccount:
  annotations: {}

# Local tasks count against these too.
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}

# null leaves an id to the platform, as OpenShift requires.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532

extraEnv: []
# As in a pod and its container: for a file that a variable names, such as POOLKEEPER_CLOUD_CA_FILE.
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
# Default: replicas prefer different nodes.
affinity: {}
priorityClassName: ""
