"""The daemon as a whole: building its parts, signals, its log and systemd."""
