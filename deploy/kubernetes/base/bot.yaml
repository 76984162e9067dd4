apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: buzzactors
spec:
  # Never more: two copies of one bot would both answer.
  replicas: 1
  serviceName: buzzactors
  selector:
    matchLabels: {app.kubernetes.io/name: buzzactors}
  template:
    metadata:
      labels: {app.kubernetes.io/name: buzzactors}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: bot
          image: buzzactors
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: agent, optional: true}
          env:
            - {name: BUZZ_ACP_PRIVATE_KEY_FILE, value: /run/key/private-key}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: key, mountPath: /run/key, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: key
          secret: {secretName: key}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: buzzactors
spec:
  clusterIP: None
  # Metrics matter most while the bot is not ready.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: buzzactors}
  ports:
    - {name: http, port: 8080, targetPort: http}
