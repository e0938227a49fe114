# The page and the Zarr views, for the servers of clsched.yaml. Needs the secrets that docs/web.md creates.
apiVersion: v1
kind: Service
metadata:
  name: clsched-web
spec:
  selector:
    app: clsched-web
  sessionAffinity: ClientIP # A pod remembers which metadata its readers have.
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: clsched-web
spec:
  replicas: 2 # They share the secret, so any of them can answer any request.
  selector:
    matchLabels:
      app: clsched-web
  template:
    metadata:
      labels:
        app: clsched-web
    spec:
      enableServiceLinks: false # They would be CLSCHED_* variables.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: web
          image: clsched:0.3.0
          args:
            - web
            - --server=clsched:50051
            - --tls-ca=/secrets/authority/ca.crt
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            - --hide-secret
          env:
            - name: CLSCHED_TOKEN
              valueFrom:
                secretKeyRef: {name: clsched-web, key: token}
            - name: CLSCHED_WEB_SECRET
              valueFrom:
                secretKeyRef: {name: clsched-web, key: secret}
          ports:
            - {name: https, containerPort: 8080}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          lifecycle:
            preStop: # The Service sends requests here for a moment after the pod is told to stop.
              exec: {command: [sleep, "5"]}
          # An HTTP probe would need the secret, and would write it into the pod's events.
          readinessProbe:
            tcpSocket: {port: https}
            periodSeconds: 5
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: authority, mountPath: /secrets/authority, readOnly: true}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
      volumes:
        - name: authority
          secret:
            secretName: clsched-web
            items: [{key: ca.crt, path: ca.crt}]
        - {name: tls, secret: {secretName: clsched-web-tls, defaultMode: 288}}
