"""The manual names only what exists, and leaves out no command or route."""

import re
from pathlib import Path

import click
import pytest

from gpud.cli import main
from gpud.config import Backend, Coordinator, Settings
from tests.support.routes import all_routes

ROOT = Path(__file__).parents[2]
PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", sorted(PAGES))


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", BLOCK.sub("", PAGES[page]))]


def code(page):
    """Each span in backticks, and each line of a block without its comment."""
    lines = (line for _, text in BLOCK.findall(PAGES[page]) for line in text.replace("\\\n", " ").splitlines())
    return [*spans(page), *(re.sub(r"(^|\s)#.*", "", line) for line in lines)]


def commands(command=main, path=()):
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, (*path, name))


COMMANDS = dict(commands())


def options(command):
    return {name for parameter in command.get_params(click.Context(command)) for name in parameter.opts} | {"-h"}


def calls(page):
    """Each is a command's path, and the words after it."""
    for text in code(page):
        for line in re.findall(r"(?:^|[ (]|bin/|dist/|\./)gpud +((?:[a-z]|--).*?)(?: [|&>;]|$)", text):
            words, path = re.sub(r"[\[\]]|(?<=--backend-parameter) \S+", " ", line).split(), ()
            while words and isinstance(COMMANDS[path], click.Group) and (*path, words[0]) in COMMANDS:
                path += (words.pop(0),)
            yield path, words


@each_page
def test_commands_and_options_exist(page):
    for path, words in calls(page):
        assert not (isinstance(COMMANDS[path], click.Group) and words and words[0].isalpha()), (path, words)
        assert {word.partition("=")[0] for word in words if re.match("--?[a-z]", word)} <= options(COMMANDS[path]), path
    # An option on its own may be a script's or an outside engine's, which the shipped config names.
    known = {name for command in COMMANDS.values() for name in options(command)}
    for path in (*ROOT.glob("scripts/*"), *ROOT.glob("scripts/benchmarks/*.py"), ROOT / "conf/gpud.toml"):
        known |= set(re.findall(r"--[a-z][\w-]*", path.read_text())) if path.is_file() else set()
    assert {match[0] for span in spans(page) if (match := re.match(r"--[a-z][\w-]*", span))} - known == set()


def test_every_command_is_named():
    named = {path for page in PAGES for path, _ in calls(page)}
    assert {path for path, command in COMMANDS.items() if not isinstance(command, click.Group)} - named == set()


@each_page
def test_settings_and_fields_exist(page):
    settings = {name for kind in (Settings, Backend, Coordinator) for name in kind.__struct_fields__}
    for language, text in BLOCK.findall(PAGES[page]):
        assert language != "toml" or set(re.findall(r"^(\w+) =", text, re.MULTILINE)) <= settings
    sources = "".join(path.read_text() for path in (*ROOT.glob("gpud/**/*.py"), *ROOT.glob("tests/support/*.py")))
    for variable in re.findall(r"\bGPUD_[A-Z_]+", PAGES[page]):
        assert variable.removeprefix("GPUD_").lower() in Settings.__struct_fields__ or f'"{variable}"' in sources
    # The metrics' names, which are put together from parts, have a test of their own. Labels are the user's.
    names = {match[1] for span in spans(page) if (match := re.fullmatch(r"([a-z]+(?:_[a-z0-9]+)+)(?: = .*)?", span))}
    words = set(re.findall(r"\w+", sources + "".join(path.read_text() for path in ROOT.glob("conf/*.*"))))
    assert {name for name in names - words if not re.match("gpud_|label_|a_b$", name)} == set()


def mentions(page):
    """Each is a method, which may be empty, and a path."""
    start = r"(?:^|(GET|POST|PATCH|DELETE) |:8620)"
    path = r"(/(?:api/v1|v1|metrics|static|healthz?|readyz|openapi\.json)[^\s?'\"]*|/$)"
    return {found for text in code(page) for found in re.findall(start + path, text)}


def matches(mention, route):
    if mention.endswith("..."):
        return route.startswith(mention.removesuffix("..."))
    return re.fullmatch(re.sub("<.*?>", "[^/]+", route), mention)


@each_page
def test_routes_exist(page):
    for method, path in mentions(page):
        if path not in ("/v1", "/api/v1"):
            assert any(method in ("", verb) and matches(path, route) for verb, route in all_routes()), (method, path)


def test_every_route_is_named():
    """A collection stands for its members."""
    named = {path + end for page in PAGES for _, path in mentions(page) for end in ("", "/NAME")}
    assert {route for _, route in all_routes() if not any(matches(path, route) for path in named)} == set()


@each_page
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", BLOCK.sub("", PAGES[page])):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings}, link
