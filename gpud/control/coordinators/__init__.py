"""Tells outside request routers which instances serve."""
