"""The routes with which an operator changes and watches the pool."""
