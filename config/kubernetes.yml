# Two replicas. Trainers take the list ["http://batchwell-0.batchwell:8470", "http://batchwell-1.batchwell:8470"].
# It needs your build of the Dockerfile, a claim named batchwell-data, and:
#   kubectl create secret generic batchwell --from-literal=token=...
apiVersion: v1
kind: Service
metadata: { name: batchwell }
spec:
  clusterIP: None
  selector: { app: batchwell }
  ports: [{ name: http, port: 8470 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: batchwell }
spec:
  serviceName: batchwell
  replicas: 2
  podManagementPolicy: Parallel
  selector: { matchLabels: { app: batchwell } }
  template:
    metadata: { labels: { app: batchwell } }
    spec:
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: batchwell
          image: batchwell
          imagePullPolicy: IfNotPresent
          command: ["batchwell", "serve", "/data", "--log-format", "json"]
          env:
            - { name: BATCHWELL_TOKEN, valueFrom: { secretKeyRef: { name: batchwell, key: token } } }
          ports: [{ name: http, containerPort: 8470 }]
          readinessProbe: { httpGet: { path: /readyz, port: http } }
          livenessProbe: { httpGet: { path: /healthz, port: http }, initialDelaySeconds: 10, timeoutSeconds: 5 }
          resources: { limits: { cpu: "8", memory: 16Gi } } # workers and the cache follow these
          volumeMounts:
            - { name: data, mountPath: /data, readOnly: true }
            - { name: state, mountPath: /state }
      volumes:
        - { name: data, persistentVolumeClaim: { claimName: batchwell-data, readOnly: true } }
        - { name: state, emptyDir: {} }
