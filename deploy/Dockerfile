# From the repository's root: docker build -f deploy/Dockerfile -t buzzactors .
FROM node:24-bookworm-slim

# The npm package of the agent to run.
ARG AGENT=@agentclientprotocol/claude-agent-acp

RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates git python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && npm install --global "$AGENT" \
    && npm cache clean --force

COPY pyproject.toml README.md LICENSE /src/
COPY buzzactors /src/buzzactors
RUN python3 -m venv /opt/buzzactors \
    && /opt/buzzactors/bin/pip install --no-cache-dir /src \
    && ln -s /opt/buzzactors/bin/buzzactors /usr/local/bin/buzzactors \
    && install -d -o node -g node /data

# The volume holds the bridge's state and, as its home, the agent's sessions and work.
ENV HOME=/data \
    BUZZ_ACP_STATE_DIR=/data/.buzzactors \
    BUZZ_ACP_HTTP=0.0.0.0:8080
USER 1000:1000
WORKDIR /data
VOLUME /data
EXPOSE 8080

# The check runs in the agent's home and outside its hiding, so -I keeps it from importing there.
HEALTHCHECK --start-period=2m \
    CMD ["python3", "-I", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz', timeout=8)"]
ENTRYPOINT ["tini", "--", "buzzactors"]
CMD ["run"]
