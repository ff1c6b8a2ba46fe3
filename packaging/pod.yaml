# Files and processes only, under the "restricted" Pod Security Standard. See docs/deploy.md.
apiVersion: v1
kind: Pod
metadata:
  name: sandbox
spec:
  automountServiceAccountToken: false
  containers:
    - name: sandbox
      image: example.com/sandbox:latest
      args: [serve, --auth-token-file, /run/secrets/token, --upload-dir, /uploads]
      workingDir: /workspace
      ports:
        - {name: rest, containerPort: 8080}
        - {name: grpc, containerPort: 9090}
      readinessProbe:
        httpGet: {path: /v1/health, port: rest}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: workspace, mountPath: /workspace}
        - {name: uploads, mountPath: /uploads}
        - {name: token, mountPath: /run/secrets/token, subPath: token, readOnly: true}
  volumes:
    - name: workspace
      emptyDir: {}
    # Or the parts of a large upload would have only the 64 MiB of /dev/shm.
    - name: uploads
      emptyDir: {}
    - name: token
      secret: {secretName: sandbox-token}
