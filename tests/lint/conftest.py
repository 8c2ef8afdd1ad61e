import pytest

import quantcheck


@pytest.fixture
def lint():
    """The JSON report, as the zoo's helpers read it."""

    def run(folder, **keywords):
        report = quantcheck.lint(folder, progress=False, **keywords)
        return report.to_dict() | {"exit_code": report.exit_code, "stdout": str(report)}

    return run
