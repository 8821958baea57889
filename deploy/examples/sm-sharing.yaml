# A pod with 4Gi of one GPU, whose kernels run under MPS, side by side with those of its neighbours.
apiVersion: v1
kind: Pod
metadata:
  name: sm-sharing
  labels:
    kai.scheduler/queue: default-queue
  annotations:
    nvidia.com/container.main.gpu-memory.limit: 4Gi
    nvidia.com/container.main.gpu-compute.mode: sm-sharing
spec:
  schedulerName: kai-scheduler
  restartPolicy: Never
  containers:
    - name: main
      image: pytorch/pytorch
      command: [python, -c, "import torch; print(torch.cuda.mem_get_info())"]
