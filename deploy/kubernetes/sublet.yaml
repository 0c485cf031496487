# One replica for each GPU. The claim `models` holds model.gguf and mmproj.gguf.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sublet
spec:
  replicas: 2
  # A new pod can start only once an old one has given up its GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: sublet}
  template:
    metadata:
      labels: {app: sublet}
    spec:
      automountServiceAccountToken: false
      # A Service called sublet would otherwise set variables named SUBLET_*.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      containers:
        # Kubernetes gives a GPU to one container, so the launcher runs all three services in it.
        - name: sublet
          image: sublet:0.1.0
          args: [--model, /models/model.gguf, --mmproj, /models/mmproj.gguf, --metrics, --drain-timeout, "60"]
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 8081}
          resources:
            limits: {nvidia.com/gpu: "1"}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          # The launcher restarts a failed service itself. This is for when that has not helped in five minutes.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 3
            failureThreshold: 30
          # The gateways need a moment to stop sending requests here.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
---
apiVersion: v1
kind: Service
metadata:
  name: sublet
spec:
  selector: {app: sublet}
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: grpc, port: 8081, targetPort: grpc, appProtocol: kubernetes.io/h2c}
