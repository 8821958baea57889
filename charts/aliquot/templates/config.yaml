apiVersion: gpu-fractioning.kai.scheduler/v1alpha1
kind: GpuFractioningConfig
metadata:
  name: default
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  nodeSelector: {{- toYaml .Values.daemonNodeSelector | nindent 4 }}
  runtimeClassName: {{ .Values.runtimeClassName | quote }}
  {{- with .Values.daemonTolerations }}
  tolerations: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with .Values.fractioningAgent }}
  fractioningAgent: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- $mps := deepCopy (.Values.mpsDaemon | default dict) }}
  {{- if eq (toString .Values.supportSmSharing) "false" }}
  {{- $_ := set $mps "enabled" false }}
  {{- end }}
  {{- with $mps }}
  mpsDaemon: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with .Values.compute }}
  compute: {{- toYaml . | nindent 4 }}
  {{- end }}
