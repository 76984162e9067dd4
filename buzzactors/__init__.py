"""One durable coding-agent session per chat channel, thread and DM."""

__version__ = "0.1.0"
