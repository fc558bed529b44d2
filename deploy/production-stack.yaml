# Values for the vLLM production stack's chart, vllm-stack. Its engines use the store of deploy/chart on their node.
# Change the image, the model and the resources. See docs/kubernetes.md.
servingEngineSpec:
  imagePullPolicy: IfNotPresent
  securityContext:
    runAsUser: 2000  # the same as the store's
    runAsGroup: 2000
    fsGroup: 2000  # for pvcStorage; it does not apply to a hostPath
    seccompProfile: {type: RuntimeDefault}
  containerSecurityContext:
    runAsNonRoot: true
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  modelSpec:
    - name: qwen3
      repository: registry.example.com/vllm-kvconnector
      tag: "0.2.0"
      modelURL: Qwen/Qwen3-8B
      replicaCount: 2
      requestCPU: 6
      requestGPU: 1
      # The DRAM tier is not part of these, as the DaemonSet has requested it.
      requestMemory: 32Gi
      limitMemory: 32Gi
      # Each pod downloads the weights to /tmp. To keep them in a volume, add `pvcStorage: 50Gi`.
      shmSize: 4Gi
      vllmConfig:
        tensorParallelSize: 1  # the chart mounts a /dev/shm of shmSize only if this is given
        enablePrefixCaching: true  # the chart turns it off otherwise
        extraArgs:
          - --kv-transfer-config
          - '{"kv_connector":"kvconnector","kv_role":"kv_both"}'
      # No sizes are set here, so the engines keep those that the DaemonSet has recorded in the store.
      env:
        - {name: KVC_DRAM_DIR, value: /kv/dram}
        - {name: KVC_DISK_DIR, value: /kv/disk}
        - {name: HOME, value: /home/vllm}
        - {name: USER, value: vllm}  # torch asks for a name, which a user id may lack
      extraVolumeMounts:
        - {name: kv-dram, mountPath: /kv/dram, subPath: kvconnector}
        - {name: kv-disk, mountPath: /kv/disk, subPath: kvconnector}
        - {name: home, mountPath: /home/vllm}
        - {name: tmp, mountPath: /tmp}
      extraVolumes:
        - {name: kv-dram, hostPath: {path: /dev/shm, type: Directory}}
        - {name: kv-disk, hostPath: {path: /var/tmp, type: Directory}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}

routerSpec:
  # Requests with the same header go to one engine. `kvaware` asks LMCache's controller, and cannot see this store.
  routingLogic: session
  sessionKey: x-session-id
  securityContext:
    runAsUser: 2000
    runAsGroup: 2000
    seccompProfile: {type: RuntimeDefault}
  containerSecurityContext:
    runAsNonRoot: true
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  env:
    - {name: HOME, value: /tmp}
    - {name: USER, value: router}
  extraVolumeMounts:
    - {name: tmp, mountPath: /tmp}
  extraVolumes:
    - {name: tmp, emptyDir: {}}
