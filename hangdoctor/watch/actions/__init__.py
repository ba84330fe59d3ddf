"""What is done about a hang: the bundle, `--exec`, the webhook, metrics and `--kill`."""
