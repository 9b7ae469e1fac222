"""Who used how much. Only the daemon that a client speaks to limits, counts and logs its request."""
