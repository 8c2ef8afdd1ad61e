import pytest

import quantcheck
from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._repair import UnrepairableError
from quantcheck._repair.repairer import Repairer


@pytest.fixture
def one_round(tmp_path):
    """Fixes what lint finds, with no engine. Returns the copy, its changes and its obstacles."""

    def no_weights(_):
        raise UnrepairableError("it needs the reference's weights")

    def run(folder, reference=None, **options):
        results = quantcheck.lint(folder, reference=reference, progress=False, **options)._results
        repairer = Repairer(
            reference and read_checkpoint(locate(str(reference))), no_weights, False
        )
        patch = repairer.fix_findings(read_checkpoint(locate(str(folder))), results)
        patch.write(tmp_path / "repaired", may_move=False)
        return (
            tmp_path / "repaired",
            [change.change for change in patch.changes],
            repairer.obstacles,
        )

    return run
