"""The status page."""

from gpud.api.routing import Routes


def add_page(route: Routes) -> None:
    pass
