{{- /* `helm upgrade --reuse-values` brings no values that the earlier chart lacked. */}}
{{- $tes := .Values.tes | default dict }}
{{- if $tes.enabled }}
{{- if not (and $tes.pools $tes.tokenSecret) }}
  {{- fail "the TES server needs tes.pools, and a Secret with its token in tes.tokenSecret" }}
{{- end }}
{{- $namespace := $tes.namespace | default .Release.Namespace }}
{{- if and .Values.namespaces (not (has $namespace .Values.namespaces)) }}
  {{- fail (printf "the TES server's namespace %s is not in namespaces; set tes.namespace" $namespace) }}
{{- end }}
{{- $name := printf "%s-tes" (include "poolkeeper.name" .) }}
{{- $state := $tes.persistence | default dict }}
{{- /* Its name differs from the operator's, so that the operator's Service and commands never pick its pod. */}}
{{- $selector := dict "app.kubernetes.io/name" "poolkeeper-tes" "app.kubernetes.io/instance" .Release.Name }}
{{- $labels := merge (deepCopy $selector) (include "poolkeeper.labels" . | fromYaml) }}
{{- $metadata := dict "name" $name "namespace" $namespace "labels" $labels }}
{{- $account := list (dict "kind" "ServiceAccount" "name" $name "namespace" $namespace) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- merge (dict "name" (print $name "-jobs")) $metadata | toYaml | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "poolkeeper.qualifiedName" . }}-jobs
subjects: {{- toYaml $account | nindent 2 }}
{{- if or $tes.storageSecrets $tes.budgets }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  {{- with $tes.storageSecrets }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ toJson . }}
    verbs: [get]
  {{- end }}
  {{- if $tes.budgets }}
  # A new quota can only add limits. The server may not change or delete one.
  - apiGroups: [poolkeeper.dev]
    resources: [batchquotas]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects: {{- toYaml $account | nindent 2 }}
{{- end }}
{{- if not $state.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- toYaml $metadata | nindent 2 }}
  # Engines ask for their tasks by id, also after the release has been installed anew.
  annotations: {{- include "poolkeeper.keep" . | nindent 4 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $state.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $state.size | default "10Gi" }}}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  replicas: 1
  # Only one server can hold the tasks.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml $labels | nindent 8 }}
      # Nextflow fails a task on the first poll that gets no answer.
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        karpenter.sh/do-not-disrupt: "true"
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      securityContext:
        {{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
        {{- merge $restricted (.Values.podSecurityContext | default dict) | toYaml | nindent 8 }}
      containers:
        - name: tes
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - tes
            - --namespace={{ $namespace }}
            - --pool={{ join "," $tes.pools }}
            - --host=0.0.0.0
            - --port=8000
            - --state-dir=/var/lib/poolkeeper/tes
            {{- if $tes.storageClaim }}
            - --mount=/mnt/storage
            {{- end }}
            {{- range $tes.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POOLKEEPER_TES_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote $tes.tokenSecret }}, key: token}
            - {name: POOLKEEPER_LOG_FORMAT, value: {{ quote .Values.log.format }}}
            {{- with $tes.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          resources: {{- toYaml ($tes.resources | default dict) | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: state, mountPath: /var/lib/poolkeeper}
            {{- if $tes.storageClaim }}
            - {name: storage, mountPath: /mnt/storage}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: state
          persistentVolumeClaim: {claimName: {{ $state.existingClaim | default $name | quote }}}
        {{- with $tes.storageClaim }}
        - name: storage
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
