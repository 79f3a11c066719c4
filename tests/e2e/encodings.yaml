# A pod with each field that the models read and that a cluster of the oldest release takes.
metadata: {name: p, labels: {empty: ""}, annotations: {a: é}}
spec:
  schedulingGates: [{name: never}]
  activeDeadlineSeconds: 9
  terminationGracePeriodSeconds: 0
  restartPolicy: OnFailure
  enableServiceLinks: false
  hostNetwork: true
  hostPID: true
  hostIPC: true
  hostUsers: true
  shareProcessNamespace: false
  hostname: h
  subdomain: s
  setHostnameAsFQDN: true
  hostAliases: [{ip: 10.0.0.1, hostnames: [a]}]
  dnsPolicy: None
  dnsConfig: {nameservers: [10.0.0.2], searches: [a], options: [{name: ndots, value: "1"}]}
  nodeSelector: {a: b}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: a, operator: In, values: [b]}]
            matchFields: [{key: metadata.name, operator: In, values: [b]}]
  tolerations: [{key: a, operator: Equal, value: b, effect: NoExecute, tolerationSeconds: -1}]
  priorityClassName: system-node-critical
  os: {name: linux}
  imagePullSecrets: [{name: s}]
  readinessGates: [{conditionType: a}]
  resources: {limits: {cpu: 2}}
  resourceClaims: [{name: a, resourceClaimName: b}, {name: c, resourceClaimTemplateName: d}]
  securityContext:
    runAsUser: 0
    runAsGroup: 1
    runAsNonRoot: false
    fsGroup: 2
    fsGroupChangePolicy: Always
    supplementalGroups: [0, 3]
    supplementalGroupsPolicy: Strict
    sysctls: [{name: fs.a, value: "1"}]
    seLinuxOptions: {user: u, role: r, type: t, level: l}
    seLinuxChangePolicy: Recursive
    seccompProfile: {type: Localhost, localhostProfile: a}
    appArmorProfile: {type: Localhost, localhostProfile: b}
  initContainers:
    - {name: sidecar, image: i, restartPolicy: Always}
  containers:
    - name: main
      image: i
      imagePullPolicy: Never
      command: [a, ""]
      args: [b]
      workingDir: /
      stdin: true
      stdinOnce: true
      tty: true
      terminationMessagePolicy: FallbackToLogsOnError
      ports: [{name: web, containerPort: 80, hostPort: 80, hostIP: 10.0.0.3, protocol: UDP}]
      resources: {requests: {cpu: 0}, limits: {cpu: 1500m, memory: 1Gi}, claims: [{name: a, request: r}]}
      resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}]
      envFrom: [{prefix: P, configMapRef: {name: c, optional: false}}, {secretRef: {name: s, optional: true}}]
      env:
        - {name: A, value: b}
        - {name: B, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: C, valueFrom: {resourceFieldRef: {containerName: main, resource: limits.cpu, divisor: 1m}}}
        - {name: D, valueFrom: {configMapKeyRef: {name: c, key: k, optional: true}}}
        - {name: E, valueFrom: {secretKeyRef: {name: s, key: k, optional: true}}}
      volumeMounts:
        - {name: dir, mountPath: /a, readOnly: true, recursiveReadOnly: Enabled, subPath: p}
        - {name: dir, mountPath: /b, mountPropagation: HostToContainer, subPathExpr: $(A)}
      volumeDevices: [{name: claim, devicePath: /dev/a}]
      startupProbe: {grpc: {port: 1, service: s}, initialDelaySeconds: 2, terminationGracePeriodSeconds: 3}
      livenessProbe: {httpGet: {host: h, port: web, path: /p, scheme: HTTPS, httpHeaders: [{name: a, value: ""}]}}
      readinessProbe: {tcpSocket: {host: h, port: 80}, successThreshold: 2}
      lifecycle: {postStart: {exec: {command: [a]}}, preStop: {sleep: {seconds: 0}}}
      securityContext:
        privileged: false
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        procMount: Default
        runAsUser: 4
        runAsGroup: 0
        runAsNonRoot: true
        capabilities: {add: [A], drop: [ALL]}
        seLinuxOptions: {level: l}
        seccompProfile: {type: Unconfined}
        appArmorProfile: {type: RuntimeDefault}
  volumes:
    - {name: dir, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
    - {name: host, hostPath: {path: /a, type: Directory}}
    - {name: claim, persistentVolumeClaim: {claimName: c, readOnly: true}}
    - {name: secret, secret: {secretName: s, optional: true, defaultMode: 0, items: [{key: k, path: p, mode: 0}]}}
    - {name: config, configMap: {name: c, optional: true, items: [{key: k, path: p}]}}
    - {name: downward, downwardAPI: {items: [{path: p, mode: 1, fieldRef: {fieldPath: metadata.name}}]}}
    - name: projected
      projected:
        sources:
          - secret: {name: s, optional: true, items: [{key: k, path: a}]}
          - configMap: {name: c, optional: true, items: [{key: k, path: b}]}
          - downwardAPI: {items: [{path: c, resourceFieldRef: {containerName: main, resource: limits.cpu}}]}
          - serviceAccountToken: {path: d, audience: a, expirationSeconds: 600}
    - {name: nfs, nfs: {server: s, path: /p, readOnly: true}}
    - {name: fc, fc: {targetWWNs: [a], lun: 0, fsType: xfs, readOnly: true}}
    - {name: wwid, fc: {wwids: [a]}}
    - {name: csi, csi: {driver: d, fsType: xfs, readOnly: false, volumeAttributes: {a: b}, nodePublishSecretRef: {name: s}}}
    - {name: flex, flexVolume: {driver: d, fsType: xfs, readOnly: true, options: {a: b}, secretRef: {name: s}}}
    - {name: rbd, rbd: {monitors: [m], image: i, pool: p, user: u, keyring: k, fsType: xfs, readOnly: true, secretRef: {name: s}}}
    - name: iscsi
      iscsi:
        {targetPortal: a, portals: [b], iqn: "iqn.2026-01.a.b:c", lun: 0, iscsiInterface: i, fsType: xfs, readOnly: true,
         initiatorName: "iqn.2026-01.a.b:d", chapAuthDiscovery: true, chapAuthSession: true, secretRef: {name: s}}
    - name: ephemeral
      ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}}
