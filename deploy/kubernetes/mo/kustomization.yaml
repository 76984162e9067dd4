# Copy this folder for each bot, put its key beside this file, and: kubectl apply -k <folder>
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
nameSuffix: -mo
labels:
  - pairs: {app.kubernetes.io/instance: mo}
    includeSelectors: true
images:
  - {name: buzzactors, newName: images.example/buzzactors, newTag: 0.1.0}
configMapGenerator:
  - name: settings
    literals:
      - BUZZ_RELAY_URL=wss://chat.example
      - BUZZ_ACP_AGENT_OWNER=npub1…
      - BUZZ_ACP_AGENT_COMMAND=claude-agent-acp
      - BUZZ_ACP_LOG_FORMAT=json
secretGenerator:
  - name: key
    files: [private-key=mo.key]
  # The agent's own secrets, such as its model's API key.
  - name: agent
    literals: []
