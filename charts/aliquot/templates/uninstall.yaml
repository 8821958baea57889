# Takes the Ready condition off the nodes, so that KAI stops placing fractional pods on them.
apiVersion: batch/v1
kind: Job
metadata:
  name: aliquot-uninstall
  namespace: {{ .Release.Namespace }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: aliquot-operator
      {{- include "aliquot.operatorPod" . | nindent 6 }}
          args: [uninstall]
