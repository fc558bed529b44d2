image:
  # Required: where you pushed the image of deploy/Dockerfile. Use the engines' own, so that all have one stored format.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Each tier is the folder `kvconnector` in its hostPath. The kubelet makes that folder with the hostPath's own mode,
# which must therefore be 1777. Sizes are in Mi, Gi or Ti.
dram:
  # The pod's memory request and limit are derived from this. The node's tmpfs must have room for it.
  size: 64Gi
  hostPath: /dev/shm
disk:
  # "0" turns the tier off. Then set KVC_DISK_SIZE=0 in the engines too.
  size: 256Gi
  hostPath: /var/tmp

# The store is private to this user id, so the engines must run under it too. vLLM's image has the user 2000.
runAsUser: 2000
runAsGroup: 2000
# A group id, for engines under other user ids. They need it in supplementalGroups and in KVC_GROUP.
sharedGroup: null

metrics:
  port: 9464
  # Listen on [::] in place of 0.0.0.0.
  ipv6: false
  podMonitor:
    # Needs the Prometheus Operator.
    enabled: false
    interval: 30s
    labels: {}

cpuRequest: 50m
# Select the nodes that run engines, since the store takes its memory on every node that it is on.
nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
priorityClassName: ""
podAnnotations: {}
