# Two pods that train under whyhang, with no shared volume. Put in your own image, which needs whyhang installed.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6 # Both pods exit with 124 after a hang, so this is three more tries.
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: your-image
          command:
            - whyhang
            - run
            - --on-hang=stop
            - --
            - torchrun
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - --nproc-per-node=8
            - train.py
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: shm # A pod's own /dev/shm has 64 MiB, too little for NCCL and loader workers.
          emptyDir:
            medium: Memory
