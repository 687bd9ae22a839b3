"""Vendors name folders by URI."""

import os
import re
from urllib.parse import unquote


def local_path(uri: str) -> str:
    """The path in a `file:` URI; empty for any other. Editors escape a drive's colon, which url2pathname misreads."""
    if not uri.startswith("file:///"):
        return ""
    path = unquote(uri.removeprefix("file://"))
    return os.path.normpath(path[1:] if re.match(r"/[A-Za-z]:", path) else path)
