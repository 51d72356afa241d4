from importlib.metadata import requires, version

from packaging.requirements import Requirement
from packaging.version import Version


def test_an_install_without_the_test_tools_gets_the_major_versions_that_the_tests_ran():
    """transformers keeps tokenizers below 1.0, whose API differs. Nothing would have kept it there for users."""
    needed = [Requirement(line) for line in requires("kvbaton")]
    for requirement in needed:
        if requirement.name != "torch" and (requirement.marker is None or requirement.marker.evaluate({"extra": ""})):
            next_major = Version(version(requirement.name)).major + 1
            assert f"{next_major}.0" not in requirement.specifier, requirement
