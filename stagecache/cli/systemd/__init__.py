"""Setting the daemon up under systemd."""
