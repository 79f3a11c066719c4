# A web server with one page. `./dev run` starts it, from the development cluster's own registry.
apiVersion: v1
kind: Pod
metadata:
  name: hello
  labels:
    app: hello
spec:
  containers:
    - name: web
      image: localhost:5000/busybox:1
      command: [tini, -g, --, sh, -c]
      args:
        - echo "Hello from $(POD) on $(NODE)" | tee /tmp/index.html; httpd -f -p 8080 -h /tmp
      env:
        - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
      readinessProbe:
        httpGet: {port: 8080}
