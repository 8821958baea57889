{{- define "aliquot.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "aliquot.labels" -}}
app.kubernetes.io/part-of: aliquot
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* What the operator's pod and the uninstall job's have in common. It ends inside the one container. */}}
{{- define "aliquot.operatorPod" -}}
serviceAccountName: aliquot-operator
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
{{- with get $.Values $field }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
containers:
  - name: operator
    image: {{ include "aliquot.image" . | quote }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    command: [aliquot-operator]
    terminationMessagePolicy: FallbackToLogsOnError
    resources: {{- toYaml .Values.resources | nindent 6 }}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities:
        drop: [ALL]
{{- end }}
