# A StatefulSet only for its stable names, which HAProxy hashes agents onto.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: replica}
spec:
  serviceName: replicas
  replicas: 2
  # In order, a replica that is unready for want of the store would keep the other from being started again.
  podManagementPolicy: Parallel
  # Time for HAProxy to resolve a restarted replica before the next one drains.
  minReadySeconds: 40
  selector:
    matchLabels: {app: replica}
  template:
    metadata:
      labels: {app: replica}
    spec:
      # The service named offmap would otherwise set OFFMAP_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: replica}
      containers:
        - name: offmap
          image: offmap
          args: [serve, doorkey]
          envFrom:
            - secretRef: {name: offmap}
          env:
            - {name: OFFMAP_STORE, value: "redis://:$(REDIS_PASSWORD)@redis:6379/0"}
          ports:
            - {name: http, containerPort: 8470}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          # No CPU limit: a throttled replica misses deadlines, and that halts agents.
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            # The replica's own copy of the active halts.
            - {name: state, mountPath: /data}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: state, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: replicas}
spec:
  clusterIP: None
  # HAProxy judges readiness itself, and needs unready replicas while the store is down.
  publishNotReadyAddresses: true
  selector: {app: replica}
  ports:
    - {name: http, port: 8470}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: replica}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: replica}
