"""A Hugging Face cache on disk, as a download leaves it, for runs that reach no Hub."""

import hashlib
import json
import shutil


def add_revision(cache, repo, revision, folder, undownloaded=()):
    """Cache a folder as a revision, and return its commit. The Hub also has `undownloaded`."""
    home = cache / f"models--{repo.replace('/', '--')}"
    commit = hashlib.sha1(f"{repo} {revision}".encode()).hexdigest()
    shutil.copytree(folder, home / "snapshots" / commit)
    for name in undownloaded:
        (home / "snapshots" / commit / name).unlink(missing_ok=True)
    names = [*(path.name for path in folder.iterdir()), *undownloaded]
    tree = {"format_version": 1, "files": {name: {"size": 1, "blob_id": commit} for name in names}}
    for path, text in ((f"refs/{revision}", commit), (f"trees/{commit}.json", json.dumps(tree))):
        (home / path).parent.mkdir(exist_ok=True)
        (home / path).write_text(text)
    return commit
