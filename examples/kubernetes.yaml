# A job of two ranks, one in each pod. This has never run on Kubernetes. Give the pods a headless Service named gpt.
#
# Kubernetes signals only a container's first process, so Python starts without a shell. The emptyDir volume is lost
# with its pod, so a new pod resumes from the run's mirror. For memory_every, also mount an emptyDir with
# `medium: Memory` at /dev/shm. That outlives a container, and not its pod.
apiVersion: batch/v1
kind: Job
metadata: {name: gpt}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 100
  template:
    spec:
      subdomain: gpt
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      volumes: [{name: local, emptyDir: {}}]
      containers:
        - name: train
          image: your-image
          command: [python, train.py]
          volumeMounts: [{name: local, mountPath: /local}]
          env:
            - {name: LOCAL_RUN, value: /local/gpt}
            - {name: MASTER_ADDR, value: gpt-0.gpt}
            - {name: MASTER_PORT, value: "29500"}
            - {name: WORLD_SIZE, value: "2"}
            - name: RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
