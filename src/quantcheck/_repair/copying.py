"""Copy a checkpoint's folder as it is: with its modes, hidden folders and linked folders."""

import os
import shutil
import stat
from collections.abc import Collection
from os.path import realpath
from pathlib import Path

# Git's store of the old weights, which would double the copy's size.
_LFS_STORE = ".git/lfs"


def copy_folder(source: Path, target: Path, excluded: Collection[str], *, may_move: bool) -> None:
    """Copy into `target`, which exists, all but the paths in `excluded`.

    A link is replaced by what it leads to, so that the copy stands alone. One that leads nowhere,
    or back to a folder that is being copied or written, stays a link. If `may_move`, the source is
    a copy that this function made, and its files are moved.
    """
    root, written = Path(realpath(source)), Path(realpath(target))

    def copy_entries(folder: Path, ancestors: tuple[Path, ...]) -> None:
        for path in list(folder.iterdir()):
            name, real = path.relative_to(source).as_posix(), Path(realpath(path))
            if name in excluded or name == _LFS_STORE:
                continue
            is_loop = any(ancestor.is_relative_to(real) for ancestor in ancestors)
            if path.is_symlink() and (may_move or not os.path.exists(path)):
                (target / name).symlink_to(path.readlink())
            elif is_loop and real.is_relative_to(root):
                (target / name).symlink_to(os.path.relpath(source / real.relative_to(root), folder))
            elif is_loop:
                (target / name).symlink_to(real)
            elif path.is_dir():
                (target / name).mkdir(exist_ok=True)
                copy_entries(path, (*ancestors, real))
            elif may_move:
                path.rename(target / name)
            elif path.is_file():
                shutil.copyfile(path, target / name)
                copy_mode(path, target / name)
        copy_mode(folder, target / folder.relative_to(source))

    copy_entries(source, (written, root))


def copy_mode(source: Path, target: Path) -> None:
    """Give `target` the source's permissions. A folder stays writable for its owner."""
    mode = stat.S_IMODE(source.stat().st_mode)
    target.chmod(mode | stat.S_IRWXU if target.is_dir() else mode & 0o777)
