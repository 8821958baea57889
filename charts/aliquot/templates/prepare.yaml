{{- /* Applies the CRDs, which Helm never upgrades, and takes over from NVIDIA's operator. Its rights go when it is done. */}}
{{- define "aliquot.prepareMetadata" -}}
name: aliquot-prepare
labels: {{- include "aliquot.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "aliquot.prepareMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "aliquot.prepareMetadata" . | nindent 2 }}
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [gpufractioningconfigs.gpu-fractioning.kai.scheduler, gpunodes.aliquot.dev, gpufractions.aliquot.dev]
    verbs: [list, watch, create, patch]
  - apiGroups: [gpu-fractioning.kai.scheduler]
    resources: [gpufractioningconfigs]
    verbs: [get, patch]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [gpu-fractioning-fractiond]
    verbs: [list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "aliquot.prepareMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: aliquot-prepare}
subjects: [{kind: ServiceAccount, name: aliquot-prepare, namespace: {{ .Release.Namespace }}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "aliquot.prepareMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: aliquot-prepare
      {{- include "aliquot.operatorPod" . | nindent 6 }}
          args: [prepare]
