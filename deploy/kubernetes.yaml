# Three nodes, at windrow-0.windrow:11211 to windrow-2.windrow:11211. See docs/containers.md.
apiVersion: v1
kind: Service
metadata:
  name: windrow
spec:
  # Clients choose the node for each key, so there is no address to balance behind.
  clusterIP: None
  # A pod that is recovering keeps its name, so that clients do not move its keys elsewhere.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: windrow
  ports:
    - name: memcached
      port: 11211
      targetPort: memcached
    - name: admin
      port: 9150
      targetPort: admin
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: windrow
spec:
  serviceName: windrow
  replicas: 3
  podManagementPolicy: Parallel
  # A rolling update leaves clients time to come back to one pod before it stops the next.
  minReadySeconds: 90
  selector:
    matchLabels:
      app.kubernetes.io/name: windrow
  template:
    metadata:
      labels:
        app.kubernetes.io/name: windrow
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 11211
        runAsGroup: 11211
        fsGroup: 11211
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      affinity:
        # Pods on one host would fail together.
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: windrow
      containers:
        - name: windrow
          # Build it from the Dockerfile, and name it as your registry has it.
          image: windrow:0.2.0
          args:
            - --memory-limit=1024
            - --threads=2
            # The file system needs some of the claim for itself.
            - --device=/var/lib/windrow/store:90G
            - --durability=always
            - --cluster=/etc/windrow/cluster.list
            # Where pods have IPv6 addresses, use [::]:9150.
            - --admin=0.0.0.0:9150
          ports:
            - name: memcached
              containerPort: 11211
            - name: admin
              containerPort: 9150
          # The memory covers --memory-limit plus 10%. With equal requests and limits, and whole
          # CPUs, a kubelet with the static CPU policy gives the pod CPUs of its own.
          resources:
            requests:
              cpu: 2
              memory: 1152Mi
            limits:
              cpu: 2
              memory: 1152Mi
          # Recovery may take up to ten minutes.
          startupProbe:
            httpGet:
              path: /readyz
              port: admin
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet:
              path: /readyz
              port: admin
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet:
              path: /healthz
              port: admin
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: store
              mountPath: /var/lib/windrow
            - name: cluster
              mountPath: /etc/windrow
              readOnly: true
      volumes:
        - name: cluster
          configMap:
            name: windrow
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        # Add the storageClassName of your local NVMe volumes.
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: windrow
data:
  # One line for each replica. A pod that returns asks the others which keys were changed there.
  cluster.list: |
    windrow-0.windrow:11211
    windrow-1.windrow:11211
    windrow-2.windrow:11211
