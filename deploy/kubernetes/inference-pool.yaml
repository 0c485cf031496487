# For the Gateway API Inference Extension. Its endpoint picker must run as the Service `sublet-epp`, for this pool.
# An HTTPRoute then names the pool as its backend: {group: inference.networking.k8s.io, kind: InferencePool, name: sublet}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: sublet
spec:
  selector:
    matchLabels: {app: sublet}
  targetPorts:
    - number: 8080
  endpointPickerRef:
    name: sublet-epp
    port: {number: 9002}
    failureMode: FailOpen
