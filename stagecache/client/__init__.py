"""The client: finding or starting the daemon, waiting for a staging, and holding its tree."""
