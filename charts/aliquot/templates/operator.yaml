apiVersion: apps/v1
kind: Deployment
metadata:
  name: aliquot-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  # The operator elects no leader, so two must never run at once. Limits hold while it is away.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: aliquot-operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: aliquot-operator
        {{- include "aliquot.labels" . | nindent 8 }}
    spec:
      {{- include "aliquot.operatorPod" . | nindent 6 }}
          args:
            - run
            - --namespace={{ .Release.Namespace }}
            - --image={{ include "aliquot.image" . }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.imagePullSecrets }}
            - --image-pull-secret={{ .name }}
            {{- end }}
            - --log-level={{ .Values.logLevel }}
          livenessProbe:
            httpGet:
              path: /healthz
              port: 8081
            timeoutSeconds: 5
