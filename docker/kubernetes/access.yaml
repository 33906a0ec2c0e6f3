# Where the pods run, whom they run as, and what Airflow's workers and triggerer may do there.
apiVersion: v1
kind: Namespace
metadata:
  name: longhist
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# The pods never call the Kubernetes API. Annotate this account to give them a cloud role for the warehouse's bucket.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: longhist
  namespace: longhist
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: launch-pods
  namespace: longhist
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: airflow-launches-pods
  namespace: longhist
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: launch-pods
subjects:
  # The accounts of the workers, which start pods, and of the triggerer, which waits for them.
  # These are their names in Airflow's Helm chart.
  - kind: ServiceAccount
    name: airflow-worker
    namespace: airflow
  - kind: ServiceAccount
    name: airflow-triggerer
    namespace: airflow
