# Reads long prompts, and would use every SM that it could get.
apiVersion: v1
kind: Pod
metadata:
  name: prefill
  labels:
    kai.scheduler/queue: default-queue
  annotations:
    nvidia.com/container.main.gpu-memory.limit: 4Gi
    nvidia.com/container.main.gpu-compute.mode: sm-sharing
    compute.aliquot.dev/main: 75%
spec:
  schedulerName: kai-scheduler
  restartPolicy: Never
  containers:
    - name: main
      image: pytorch/pytorch
      command: [python, -u, /example/transformer.py, prefill, "120"]
      volumeMounts: [{name: example, mountPath: /example}]
  volumes: [{name: example, configMap: {name: transformer}}]
---
# Makes one token at a time, and a user waits for each.
apiVersion: v1
kind: Pod
metadata:
  name: decode
  labels:
    kai.scheduler/queue: default-queue
  annotations:
    nvidia.com/container.main.gpu-memory.limit: 4Gi
    nvidia.com/container.main.gpu-compute.mode: sm-sharing
    compute.aliquot.dev/main: 25%
spec:
  schedulerName: kai-scheduler
  restartPolicy: Never
  containers:
    - name: main
      image: pytorch/pytorch
      command: [python, -u, /example/transformer.py, decode, "120"]
      volumeMounts: [{name: example, mountPath: /example}]
  volumes: [{name: example, configMap: {name: transformer}}]
