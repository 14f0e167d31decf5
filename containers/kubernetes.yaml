# kubectl apply -f containers/kubernetes.yaml && kubectl logs -f job/gds-store
apiVersion: batch/v1
kind: Job
metadata:
  name: gds-store
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
      containers:
        - name: gds-store
          image: gds-store:cuda # Push it to your registry, and name it here.
          command: [gds-store, doctor, /data]
          env:
            # NVIDIA's container runtime then passes /dev/nvidia-fs* in. A hostPath would show
            # the devices, but only a privileged container could open them.
            - name: NVIDIA_GDS
              value: enabled
          resources:
            limits:
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            # A pod cannot set its memory-lock limit, and this lifts it only for root. Any other
            # user has the runtime's: set LimitMEMLOCK=infinity in containerd's systemd unit.
            capabilities:
              drop: [ALL]
              add: [IPC_LOCK]
          volumeMounts:
            - name: data
              mountPath: /data
            - name: udev
              mountPath: /run/udev
              readOnly: true
      volumes:
        # GDS does not work on the container's own overlayfs. A local PersistentVolume serves too.
        - name: data
          hostPath:
            path: /mnt/nvme
            type: Directory
        # cuFile looks up drives here.
        - name: udev
          hostPath:
            path: /run/udev
            type: Directory
