# A pod with 8Gi of one GPU. It takes turns with its neighbours, and sees 8Gi as the size of the card.
apiVersion: v1
kind: Pod
metadata:
  name: time-slicing
  labels:
    kai.scheduler/queue: default-queue
  annotations:
    nvidia.com/container.main.gpu-memory.limit: 8Gi
spec:
  schedulerName: kai-scheduler
  restartPolicy: Never
  containers:
    - name: main
      image: pytorch/pytorch
      command: [python, -c, "import torch; print(torch.cuda.mem_get_info())"]
