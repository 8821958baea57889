# A notebook that is sure of 4Gi, and may use up to 32Gi while the GPU has room. When a neighbour needs its own request,
# the kernel that burst is ended; the server and its open files stay.
apiVersion: v1
kind: Pod
metadata:
  name: notebook
  labels:
    kai.scheduler/queue: default-queue
  annotations:
    nvidia.com/container.notebook.gpu-memory.request: 4Gi
    nvidia.com/container.notebook.gpu-memory.limit: 32Gi
spec:
  schedulerName: kai-scheduler
  containers:
    - name: notebook
      image: quay.io/jupyter/pytorch-notebook:cuda12-latest
      ports:
        - containerPort: 8888
