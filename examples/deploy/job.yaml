# A Troupe program as an Indexed Job of Kubernetes 1.29 or later, with one rank in each pod:
#
#   openssl rand -hex 32 | kubectl create secret generic trainer --from-file=token=/dev/stdin
#   kubectl apply -f job.yaml

apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  clusterIP: None  # Gives each pod a name.
  publishNotReadyAddresses: true
  selector:
    job-name: trainer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # A pod that replaces another joins the run again. In a run with no folder the loss of the first ends all, so
  # each rank has its own count of failures.
  backoffLimitPerIndex: 4
  maxFailedIndexes: 0
  podReplacementPolicy: Failed  # A rank must have handed its part over before its successor comes.
  podFailurePolicy:
    rules:
      - action: Ignore  # An eviction or a preemption is no failure of the program's.
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      subdomain: trainer
      restartPolicy: Never
      containers:
        - name: trainer
          image: troupe
          imagePullPolicy: IfNotPresent
          command: [allreduce]
          env:
            - name: TROUPE_SIZE
              value: "4"
            - name: TROUPE_ADDRESS
              value: trainer-0.trainer:7000
            - name: TROUPE_PORTS
              value: "7001"
            - name: TROUPE_CONNECT_TIMEOUT  # The first pod may be the last to get a machine.
              value: "900"
            - name: TROUPE_TOKEN_FILE
              value: /run/secrets/troupe/token
            - name: TROUPE_JOB
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['controller-uid']
          volumeMounts:
            - name: secret
              mountPath: /run/secrets/troupe
              readOnly: true
      volumes:
        - name: secret
          secret:
            secretName: trainer
