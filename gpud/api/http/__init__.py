"""HTTP itself: the server, routes, access rules and limits. Only this package knows waitress."""
