# Two replicas of the image from the Dockerfile, with one GPU each.
#   kubectl create secret generic sconce --from-literal=api-key=KEY
#   kubectl apply -f configs/kubernetes.yaml
# This file has never been applied to a cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sconce
spec:
  replicas: 2
  selector:
    matchLabels: {app: sconce}
  template:
    metadata:
      labels: {app: sconce}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # More than the pause before the stop and the drain together.
      terminationGracePeriodSeconds: 135
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: sconce
          image: sconce
          args:
            - Qwen/Qwen2.5-7B-Instruct
            - --shutdown-timeout=120
            - --max-num-queued-reqs=1024
            - --log-format=json
            - --disable-access-log-for-endpoints=/health,/metrics
          env:
            - {name: HF_HOME, value: /models}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: sconce, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {nvidia.com/gpu: 1}
          # The port is closed until the model has loaded. This allows half an hour for its download.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # After SIGTERM new requests get a 503, so the Service has to stop sending first.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        # With a persistent volume instead, a new pod need not download the model.
        - name: models
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: sconce
spec:
  selector: {app: sconce}
  ports:
    - {name: http, port: 8000, targetPort: http}
