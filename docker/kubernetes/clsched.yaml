# Needs the two secrets that docs/operations.md creates, and an image built with --target nvidia.
apiVersion: v1
kind: Service
metadata:
  name: clsched
spec:
  clusterIP: None # its name resolves to every ready pod, and the client spreads jobs over them
  selector:
    app: clsched
  ports:
    - {name: grpc, port: 50051}
    - {name: direct, port: 50053}
    - {name: metrics, port: 9100}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: clsched
spec:
  serviceName: clsched
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: clsched
  template:
    metadata:
      labels:
        app: clsched
    spec:
      terminationGracePeriodSeconds: 40 # preStop, --grace, and time to stop
      enableServiceLinks: false # they would be CLSCHED_* variables
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # or each start would visit every stored file
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: clsched
          image: clsched:0.3.0
          args:
            - serve
            - --grace=25
            - --state-dir=/state
            # - --direct=0.0.0.0:50053 # Bulk data is several times as fast this way, but travels unencrypted.
            - --metrics=0.0.0.0:9100
            - --token-file=/secrets/tokens/tokens
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: direct, containerPort: 50053}
            - {name: metrics, containerPort: 9100}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {nvidia.com/gpu: 1, memory: 8Gi}
          lifecycle:
            preStop: # Clients find this pod in DNS for a moment after it is told to stop.
              exec: {command: [sleep, "5"]}
          startupProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 50052}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: state, mountPath: /state}
            - {name: tokens, mountPath: /secrets/tokens, readOnly: true}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tokens, secret: {secretName: clsched-tokens, defaultMode: 288}}
        - {name: tls, secret: {secretName: clsched-tls, defaultMode: 288}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 500Gi}
