"""What an operator sees and does: logs, the control socket, health, metrics and systemd."""
