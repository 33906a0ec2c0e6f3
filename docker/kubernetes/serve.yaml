# `longhist serve`, for rankers in the cluster: http://longhist-serve.longhist:8321. It needs access.yaml, a warehouse
# at a URI, LONGHIST_REDIS_URL and LONGHIST_SERVE_TOKEN in the secret "longhist", and the config:
#   kubectl create configmap longhist --namespace longhist --from-file longhist.toml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: longhist-serve
  namespace: longhist
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: longhist-serve}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: longhist-serve}
    spec:
      serviceAccountName: longhist
      # Otherwise the Service below would set variables named LONGHIST_SERVE_*.
      enableServiceLinks: false
      # Longer than --drain plus the 20 seconds that requests under way are given.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 50000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serve
          image: longhist-cpu # name your registry's copy
          # One worker for each CPU below. --drain is the time that the Service takes to stop sending requests.
          args: [longhist, serve, --host=0.0.0.0, --port=8321, --workers=4, --drain=10]
          env:
            - {name: LONGHIST_CONFIG, value: /etc/longhist/longhist.toml}
          envFrom:
            - secretRef: {name: longhist}
          ports:
            - {name: http, containerPort: 8321}
          # /healthz is 503 until a model is loaded. A restart would not mend that, so liveness asks less.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: http}
            initialDelaySeconds: 120
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/longhist, readOnly: true}
      volumes:
        - name: config
          configMap: {name: longhist}
---
apiVersion: v1
kind: Service
metadata:
  name: longhist-serve
  namespace: longhist
spec:
  selector: {app.kubernetes.io/name: longhist-serve}
  ports:
    - {name: http, port: 8321, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: longhist-serve
  namespace: longhist
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: longhist-serve}
