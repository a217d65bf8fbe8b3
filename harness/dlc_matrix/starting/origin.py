"""Where this copy of dlc-matrix came from, for the files that `init` writes."""

import json
from importlib import metadata

from dlc_matrix import __version__
from dlc_matrix.host.network import mask_logins


def this_package() -> str:
    """Return the requirement that installs this copy, which may not come from an index."""
    origin = json.loads(metadata.distribution("dlc-matrix").read_text("direct_url.json") or "{}")
    if not origin:
        return f"dlc-matrix>={__version__}"
    address, git = (
        mask_logins(origin["url"]).replace("****@", "git@" * origin["url"].startswith("ssh")),
        origin.get("vcs_info"),
    )
    return f"dlc-matrix @ git+{address}@{git['commit_id']}" if git else f"dlc-matrix @ {address}"
