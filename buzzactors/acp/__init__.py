"""The ACP-child actor: the only code that touches the agent."""
