"""The commands, options, variables and configs that the manual shows are those that the code has."""

import ast
import re
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from kvbaton.cli import app, roles
from kvbaton.cli.options import new_app
from kvbaton.config import ClusterConfig, WorkerConfig, load_config, parse_config
from support.manual import PAGES, ROOT, blocks, commands, section, text

ROLES = "router, ctx, gen and sidecar"
# Set by kvbaton for its own child processes.
INTERNAL_VARIABLES = {"KVBATON_METRICS_SOCKETS", "KVBATON_ROUTER_SOCKET"}


@pytest.fixture(scope="module")
def parsers():
    """Each command by its name. `kvbaton` only passes a role's arguments on, so those are built here."""
    found = {name: command for name, command in get_command(app).commands.items() if not command.hidden}

    def keep(role, function):
        role_app = new_app()
        role_app.command()(function)
        found[role] = get_command(role_app)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(roles, "_parse_and_run", keep)
        roles.router(None)
        roles.worker("ctx", None)
        roles.worker("gen", None)
        roles.sidecar(None)
    return found


def options_of(command):
    """The first long spelling of each option that its help shows."""
    shown = [option for option in command.params if option.param_type_name == "option" and not option.hidden]
    return {next(name for name in option.opts if name.startswith("--")) for option in shown}


def options_in(tables):
    first_cells = " ".join(re.findall(r"^\| ([^|]+)", tables, re.MULTILINE))
    return set(re.findall(r"`(--[\w-]+)", first_cells))


def test_the_manual_lists_the_options_that_each_command_has(parsers):
    common = options_in(section("docs/cli.md", "Common options"))
    common |= options_in(text("docs/migrating.md").split("### Flags that are refused")[0])
    actual = {}
    for name, command in parsers.items():
        actual.setdefault(ROLES if name in roles.SUMMARIES else name, set()).update(options_of(command))
    for title, options in actual.items():
        listed = options_in(section("docs/cli.md", title))
        assert listed <= options, title
        assert options - listed - common == set(), title


@pytest.mark.parametrize("page", PAGES)
def test_every_kvbaton_command_parses_and_its_settings_are_valid(page, parsers):
    for words in commands(page):
        while re.match(r"[A-Z_]+=", words[0]) and words[1:]:
            del words[0]
        if words[0] == "kvbaton":
            given = parsers[words[1]].make_context(words[1], words[2:]).params
            example = given.get("file") and Path(given["file"]).parent.name == "examples"
            load_config(ROOT / given["file"] if example else None, given.get("overrides") or ())


@pytest.mark.parametrize("page", PAGES)
def test_every_config_loads_and_all_python_parses(page):
    keys = ClusterConfig.model_fields.keys() | WorkerConfig.model_fields.keys()
    for block in blocks(page, "yaml"):
        settings = yaml.safe_load(block)
        settings = settings.get("config", settings)  # where the chart's values hold it
        if settings.keys() & keys:
            assert parse_config(settings).ignored_keys == ()
    for block in blocks(page, "python"):
        ast.parse(block)


def test_the_manual_names_the_make_targets_that_exist():
    targets = set(re.findall(r"^([a-z][\w-]*):", text("Makefile"), re.MULTILINE))
    named = {
        target for page in PAGES for target in re.findall(r"(?m)(?:`|^)make ([a-z][\w-]*)(?=`| +[A-Z#]|$)", text(page))
    }
    assert named == targets


def test_the_manual_names_the_environment_variables_that_exist():
    source = " ".join(
        file.read_text() for top in ("libs", "services", "sidecar") for file in (ROOT / top).rglob("*.py")
    )
    variable = r"\bKVBATON_[A-Z_]*[A-Z]\b"
    documented = set(re.findall(variable, text("docs/configuration.md") + text("docs/security.md")))
    assert documented == set(re.findall(variable, source)) - INTERNAL_VARIABLES
