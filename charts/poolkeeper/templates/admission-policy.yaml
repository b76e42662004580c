{{- /* RBAC can't narrow a right by label or prefix, so this does. It applies to the operator alone. */ -}}
{{- /* `helm upgrade --reuse-values` brings no values that the earlier chart lacked. */ -}}
{{- if dig "enabled" true (.Values.admissionPolicy | default dict) }}
{{- $name := include "poolkeeper.name" . }}
{{- $policy := printf "%s.%s" .Release.Namespace $name }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $policy }}
  labels: {{- include "poolkeeper.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [configmaps, pods, events]
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [leases]
      - apiGroups: [poolkeeper.dev]
        apiVersions: ["*"]
        operations: [UPDATE, DELETE]
        resources: [elasticpools, arrayjobs]
      {{- if .Values.namespaces }}
      - apiGroups: [poolkeeper.dev]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [elasticpools/status, arrayjobs/status, batchquotas/status]
      - apiGroups: [poolkeeper.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [batchusages]
      {{- end }}
  matchConditions:
    - name: by-the-operator
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  variables:
    - name: resource
      expression: request.resource.resource
    - name: isPoolOrJob
      expression: variables.resource in ['elasticpools', 'arrayjobs']
    # What was there before decides, so that a write can't make an object ours by labelling it.
    - name: target
      expression: "dyn(request.operation == 'CREATE' ? object : oldObject)"
  validations:
    # By name, since a ledger that has lost its label must still be written again.
    - expression: >-
        variables.resource != 'configmaps' ||
        variables.target.metadata.name.matches('^poolkeeper-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}-')
      message: the operator may write only the ConfigMaps named poolkeeper-<a job's uid>-...
      reason: Forbidden
    - expression: >-
        variables.resource != 'pods' ||
        'poolkeeper.dev/job-uid' in variables.target.metadata.?labels.orValue({}) ||
        'poolkeeper.dev/try' in variables.target.metadata.?annotations.orValue({}) ||
        'poolkeeper.dev/cleanup' in variables.target.metadata.?finalizers.orValue([])
      message: the operator may write only its jobs' pods
      reason: Forbidden
    - expression: >-
        variables.resource != 'events' ||
        variables.target.involvedObject.?apiVersion.orValue('').startsWith('poolkeeper.dev/')
      message: the operator may write only Events about pools and jobs
      reason: Forbidden
    - expression: variables.resource != 'leases' || variables.target.metadata.name == '{{ $name }}'
      message: the operator may create only its own Lease
      reason: Forbidden
    - expression: >-
        !variables.isPoolOrJob || request.operation != 'UPDATE' ||
        object.metadata.generation == oldObject.metadata.generation
      message: the operator may not edit a spec
      reason: Forbidden
    - expression: >-
        !variables.isPoolOrJob || request.operation != 'DELETE' ||
        has(variables.target.spec.ttlSecondsAfterFinished) || namespaceObject.status.phase == 'Terminating'
      message: the operator may delete only jobs that have ttlSecondsAfterFinished, or what is in a deleted namespace
      reason: Forbidden
    {{- with .Values.namespaces }}
    - expression: variables.resource == 'leases' || request.namespace in {{ toJson . }}
      message: the operator may write only in the namespaces that it serves
      reason: Forbidden
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $policy }}
  labels: {{- include "poolkeeper.labels" . | nindent 4 }}
spec:
  policyName: {{ $policy }}
  validationActions: [Deny]
{{- end }}
