# vLLM sizes its cache from the GPU's total, and aborts if the free memory changes while it profiles. With the request
# equal to the limit, it sees a 24Gi GPU whose free memory never depends on its neighbours.
apiVersion: v1
kind: Pod
metadata:
  name: vllm
  labels:
    kai.scheduler/queue: default-queue
  annotations:
    nvidia.com/container.vllm.gpu-memory.request: 24Gi
    nvidia.com/container.vllm.gpu-memory.limit: 24Gi
spec:
  schedulerName: kai-scheduler
  containers:
    - name: vllm
      image: vllm/vllm-openai
      # The utilization is a part of the 24Gi. The rest is for CUDA contexts and graphs.
      args: [--model, Qwen/Qwen2.5-7B-Instruct, --gpu-memory-utilization, "0.9"]
      ports:
        - containerPort: 8000
