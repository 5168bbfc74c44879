"""Sources on the Hugging Face Hub."""

import os
import re
from pathlib import PurePath

from evalviz.core.errors import EvalvizError, one_line, require


def download(address: str) -> str:
    """Fetch `hf://owner/repo[@revision][/path]` into the Hub's cache, and return the local path."""
    match = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?", address)
    if not match or ".." in PurePath(match[3] or "").parts:
        raise EvalvizError(f"{address}: write hf://owner/repo or hf://owner/repo/path.")
    hub = require("huggingface_hub", "hub")
    inner = (match[3] or "").strip("/")
    wanted = [f"{inner}/*" if inner else "*", inner, "*evalviz.toml", "*args.yml"]
    try:
        root = hub.snapshot_download(
            match[1],
            revision=match[2],
            allow_patterns=wanted,
            ignore_patterns=["*.mp4", "*.gif", "*tfevents*", "*optimizer*", "*replay_buffer*"],
        )
    except Exception as error:  # the Hub's client raises its transport's errors as well as its own
        raise EvalvizError(
            f"{address}: cannot be fetched ({one_line(error)}). Check the name and the network."
        ) from error
    return os.path.join(root, inner)
