# Notebooks that can hold more than the card between them. An idle one's burst moves to host memory when another needs
# the room, and moves back when it computes again. The memory limit has room for that burst.
apiVersion: v1
kind: Pod
metadata:
  name: notebook-1
  labels:
    kai.scheduler/queue: default-queue
  annotations:
    nvidia.com/container.notebook.gpu-memory.request: 1Gi
    nvidia.com/container.notebook.gpu-memory.limit: 20Gi
    reclaim.aliquot.dev/notebook: spill
spec:
  schedulerName: kai-scheduler
  containers:
    - name: notebook
      image: quay.io/jupyter/pytorch-notebook:cuda12-latest
      resources:
        requests: {memory: 16Gi}
        limits: {memory: 30Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: notebook-2
  labels:
    kai.scheduler/queue: default-queue
  annotations:
    nvidia.com/container.notebook.gpu-memory.request: 1Gi
    nvidia.com/container.notebook.gpu-memory.limit: 20Gi
    reclaim.aliquot.dev/notebook: spill
spec:
  schedulerName: kai-scheduler
  containers:
    - name: notebook
      image: quay.io/jupyter/pytorch-notebook:cuda12-latest
      resources:
        requests: {memory: 16Gi}
        limits: {memory: 30Gi}
