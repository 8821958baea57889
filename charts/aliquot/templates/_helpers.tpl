{{- define "aliquot.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "aliquot.labels" -}}
app.kubernetes.io/part-of: aliquot
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* A setting that is on unless it is given as false. */}}
{{- define "aliquot.isOn" -}}
{{ if ne (toString .) "false" }}true{{ end }}
{{- end }}

{{/* What the operator's pod and the hooks' have in common. It ends inside the one container. */}}
{{- define "aliquot.operatorPod" -}}
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $.Values $field }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  {{- if not (.Values.openshift).enabled }}
  runAsUser: 65532
  runAsGroup: 65532
  {{- end }}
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
