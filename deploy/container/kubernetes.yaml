# Push the image to your registry, and name it below. Then:
#
#   kubectl create secret generic slotstream \
#     --from-literal=SLOTSTREAM_API_KEYS=KEY --from-literal=SLOTSTREAM_ADMIN_KEY=OTHER_KEY
#   kubectl apply -f deploy/container/kubernetes.yaml
#
# Each pod is a whole server with a volume of its own, so Admin calls cover only the pod that answers.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: slotstream
spec:
  serviceName: slotstream
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: slotstream }
  template:
    metadata:
      labels: { app: slotstream }
    spec:
      # Kubernetes would set SLOTSTREAM_PORT to the URL of the service below.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause before the signal, then drain_timeout, and some to spare.
      terminationGracePeriodSeconds: 50
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: slotstream
          image: registry.example.com/slotstream:0.1.0 # FILL IN
          envFrom:
            - secretRef: { name: slotstream }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8000 }
          resources:
            # Threads and the cache are sized from these. For the CUDA image, add nvidia.com/gpu: 1.
            limits: { cpu: "4", memory: 8Gi }
          startupProbe: # The first start downloads the models.
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: { path: "/readyz?model=*", port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 15
            timeoutSeconds: 5
          lifecycle:
            # So that the service sends no more requests by the time that they would be refused.
            preStop:
              exec: { command: [sleep, "10"] }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /var/lib/slotstream }
            - { name: uploads, mountPath: /tmp }
      volumes:
        - { name: uploads, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: models }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: slotstream
spec:
  selector: { app: slotstream }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c }
    - { name: http, port: 8000, targetPort: http }
