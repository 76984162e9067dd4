# Put the key in deploy/mo.key, readable by user 1000, then:
#   BUZZ_RELAY_URL=wss://… BUZZ_ACP_AGENT_OWNER=npub1… docker compose -f deploy/compose.yaml up -d
services:
  mo:
    image: buzzactors
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      BUZZ_RELAY_URL: ${BUZZ_RELAY_URL:?give the relay's address}
      BUZZ_ACP_AGENT_OWNER: ${BUZZ_ACP_AGENT_OWNER:?give the owner's public key}
      BUZZ_ACP_AGENT_COMMAND: claude-agent-acp
      BUZZ_ACP_PRIVATE_KEY_FILE: /run/secrets/mo-key
      ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
    secrets: [mo-key]
    volumes: [mo:/data]
    ports: ["127.0.0.1:8080:8080"]
    restart: unless-stopped
    stop_grace_period: 15s
    read_only: true
    # Podman would make /run writable by all, and Landlock could then not deny the key below it.
    tmpfs: ["/tmp:exec", "/run:mode=755"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

secrets:
  mo-key:
    file: mo.key

volumes:
  mo:
