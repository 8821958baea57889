{{- range $name := list "aliquot-operator" "aliquot-agent" "aliquot-mps" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot-operator
  labels: {{- include "aliquot.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [gpu-fractioning.kai.scheduler]
    resources: [gpufractioningconfigs]
    verbs: [list, watch, delete]
  - apiGroups: [gpu-fractioning.kai.scheduler]
    resources: [gpufractioningconfigs/status]
    verbs: [patch]
  - apiGroups: [aliquot.dev]
    resources: [gpunodes]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [aliquot.dev]
    resources: [gpufractions]
    verbs: [list, watch, create, patch]
  - apiGroups: [aliquot.dev]
    resources: [gpufractions/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aliquot-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, watch, create, patch, delete]
  # To replace an MPS pod that has no clients.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot-agent
  labels: {{- include "aliquot.labels" . | nindent 4 }}
rules:
  - apiGroups: [aliquot.dev]
    resources: [gpunodes]
    verbs: [list, watch]
  - apiGroups: [aliquot.dev]
    resources: [gpunodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Whoever may view a namespace may view its fractions.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- include "aliquot.labels" . | nindent 4 }}
rules:
  - apiGroups: [aliquot.dev]
    resources: [gpufractions]
    verbs: [get, list, watch]
{{- range list (list "ClusterRole" "aliquot-operator") (list "Role" "aliquot-operator") (list "ClusterRole" "aliquot-agent") }}
{{- $kind := first . }}
{{- $name := last . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ $.Release.Namespace }}
{{- end }}
