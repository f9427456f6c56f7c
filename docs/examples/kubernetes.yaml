# One model on one GPU for each pod. See ../deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenmill
spec:
  replicas: 1
  selector:
    matchLabels: {app: tokenmill}
  template:
    metadata:
      labels: {app: tokenmill}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45  # preStop, --drain-timeout, and time to exit
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: registry.example.com/tokenmill:0.1.0
          # With --device cuda, a pod that cannot use its GPU fails and does not run on the CPU.
          args: [Qwen/Qwen3-8B, --device, cuda, --drain-timeout, "30"]
          env:
            - name: TOKENMILL_API_KEY
              valueFrom:
                secretKeyRef: {name: tokenmill, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenmill, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          # The port opens once the model has generated a token. This allows 30 minutes for that.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # The Service stops sending requests before the port closes.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}  # for NCCL, with several GPUs
---
apiVersion: v1
kind: Service
metadata:
  name: tokenmill
spec:
  selector: {app: tokenmill}
  ports:
    - {name: http, port: 8000, targetPort: http}
