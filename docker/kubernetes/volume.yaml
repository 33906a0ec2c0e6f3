# For a warehouse on a shared volume; one in s3:// needs none. Set a storageClassName that offers ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: longhist
  namespace: longhist
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Ti
